#!/usr/bin/env bash
# Checks cuBLAS and candle on one NVIDIA GPU, with the programs that build-interop.sh put in the folder $1.
# Needs torchrun, and CUDA 13's libraries and NCCL: installed, or from PyTorch's wheels.
set -uo pipefail

programs=$(realpath "${1:?usage: interop.sh FOLDER}")
wheels=$(python3 -c 'import glob, nvidia; print(":".join(glob.glob(nvidia.__path__[0] + "/*/lib")))' 2>/dev/null)
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${wheels:+$wheels:}/usr/local/cuda/lib64
export ANYACCEL_DEVICE=cuda
failed=0

check() {
    echo "== $1"
    shift
    "$@" || { echo "FAILED"; failed=1; }
}

# Two ranks on one card. NCCL allows that only if it takes them for different hosts.
two_ranks() {
    # shellcheck disable=SC2016
    ANYACCEL_SHARE_DEVICES=1 NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 timeout 120 \
        torchrun --nproc-per-node=2 --master-addr=127.0.0.1 --no-python \
        bash -c 'NCCL_HOSTID=rank-$RANK exec "$@"' - "$@"
}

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
