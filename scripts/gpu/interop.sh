#!/usr/bin/env bash
# Checks cuBLAS and candle on one NVIDIA GPU, with the programs that build-interop.sh put in the folder $1.
# Needs torchrun, and CUDA 13's libraries and NCCL: installed, or from PyTorch's wheels.
set -uo pipefail

programs=$(realpath "${1:?usage: interop.sh FOLDER}")
source "$(dirname "$0")/common.sh"

same_loss() {
    local alone together
    alone=$("$programs/data_parallel") && together=$(two_ranks "$programs/data_parallel") || return
    printf 'one process:\n%s\ntwo processes:\n%s\n' "$alone" "$together"
    printf '%s\n%s\n' "$alone" "$together" | awk '
        /^final loss .* on Cuda/ { if (!count++) alone = $3; wrong += $3 > 0.2 || ($3 - alone) ^ 2 > 0.0005 ^ 2 }
        END { exit wrong || count != 3 }'
}

check "cuBLAS" "$programs/cublas"
check "candle, one process" "$programs/training" --include-ignored --skip ranks_
check "candle, two processes" two_ranks "$programs/training" --test-threads=1 ranks_
check "the same loss with one process and with two" same_loss
check "feeding" "$programs/feeding"
exit $failed
