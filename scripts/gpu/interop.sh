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

# Gradients in bf16 are rounded before they are averaged, so these losses are only alike.
sharded() {
    { "$programs/sharded" && two_ranks "$programs/sharded"; } |
        awk '{ print } /^final loss .* on Cuda/ { count++; wrong += !($3 < 0.01) } END { exit wrong || count != 2 }'
}

check "cuBLAS" "$programs/cublas"
check "candle, one process" "$programs/training" --include-ignored --skip ranks_
check "candle, two processes" two_ranks "$programs/training" --test-threads=1 ranks_
check "the same loss with one process and with two" same_loss
check "a custom operation and a sharded optimizer" sharded
check "feeding" "$programs/feeding"
check "operations" "$programs/operations"
exit $failed
