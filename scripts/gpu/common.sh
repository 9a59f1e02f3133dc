# What the checks of other libraries share. They source it, and end with `exit $failed`.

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
# Jobs that run at the same time each set a `port`.
two_ranks() {
    # shellcheck disable=SC2016
    ANYACCEL_SHARE_DEVICES=1 NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 timeout 120 \
        torchrun --nproc-per-node=2 --master-addr=127.0.0.1 --master-port="${port:-29500}" --no-python \
        bash -c 'NCCL_HOSTID=rank-$RANK exec "$@"' - "$@"
}
