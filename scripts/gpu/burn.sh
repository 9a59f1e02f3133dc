#!/usr/bin/env bash
# Checks burn on one NVIDIA GPU, with the programs that build-burn.sh put in the folder $1.
# Needs torchrun, CUDA 13's toolkit, and NCCL: installed, or from PyTorch's wheels.
set -uo pipefail

programs=$(realpath "${1:?usage: burn.sh FOLDER}")
source "$(dirname "$0")/common.sh"
logs=$(mktemp -d)
trap 'rm -r "$logs"' EXIT
cd "$logs" || exit

# Each process compiles its own kernels, so what is not timed runs side by side.
declare -A started=()
start() {
    local name=$1 port=$((29510 + ${#started[@]}))
    "${@:2}" >"$name" 2>&1 &
    started[$name]=$!
}

finish() {
    wait "${started[$1]}"
    local status=$?
    cat "$1"
    return $status
}

same_loss() {
    finish alone && finish together || return
    [ "$(cat alone together | grep -o 'on cuda:0, averaging on the device' | wc -l)" = 3 ] && awk '
        /^final loss/ { if (!count++) alone = $3; wrong += $3 !~ /^0\.0[0-9]+$/ || ($3 - alone) ^ 2 > 0.0005 ^ 2 }
        END { exit wrong || count != 3 }' alone together
}

# Its arguments start the program.
averaging() {
    "$@" "$programs/burn_averaging" $RANDOM | tee averaging &&
        awk '/^added/ { added = $2; found = 1 } END { exit !(found && added <= 2) }' averaging
}

tests=("$programs/burn_training" --test-threads=1)
start alone timeout 120 "$programs/burn_data_parallel"
start together two_ranks "$programs/burn_data_parallel"
start one timeout 120 "${tests[@]}" --skip ranks_
start averages two_ranks "${tests[@]}" ranks_average ranks_wait
start failures two_ranks "${tests[@]}" ranks_fail
start others two_ranks "${tests[@]}" ranks_ --skip ranks_average --skip ranks_wait --skip ranks_fail

check "burn, one process" finish one
for name in averages failures others; do check "burn, two processes: $name" finish $name; done
check "the same loss with one process and with two" same_loss
wait
check "averaging adds at most 2 ms, on one rank" averaging timeout 120
check "averaging adds at most 2 ms, on two ranks" averaging two_ranks
exit $failed
