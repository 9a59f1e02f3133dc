#!/usr/bin/env bash
# Builds the programs that interop.sh runs, into the folder $1. No GPU is needed.
# CUDA_COMPUTE_CAP is the GPU's compute capability (default 90). CUDA 13.0 comes from conda-forge.
set -euo pipefail

mkdir -p "${1:?usage: build-interop.sh FOLDER}"
out=$(realpath "$1")
cd "$(dirname "$0")/../.."

toolkit=${ANYACCEL_CI_CACHE:-$HOME/.cache/anyaccel-ci}/cuda-13.0
if [ ! -x "$toolkit/bin/nvcc" ]; then
    micromamba create -y -q -p "$toolkit" -c conda-forge cuda-version=13.0 cuda-nvcc-impl cuda-cudart-dev \
        cuda-driver-dev cuda-nvrtc-dev libcublas-dev libcurand-dev
fi

# candle's kernels for quantized models take most of its build time, and these programs use none. They are
# compiled as empty files, so a program that did use one would fail to link.
cat >"$toolkit/bin/nvcc-unquantized" <<'WRAPPER'
#!/usr/bin/env bash
case ${!#} in
*/moe_*.cu | */mmq_*.cu | */mmvq_*.cu | */quantized.cu)
    empty=$(mktemp -d)
    trap 'rm -r "$empty"' EXIT
    touch "$empty/$(basename "${!#}")"
    "${0%/*}/nvcc" "${@:1:$#-1}" "$empty"/*.cu ;;
*) exec "${0%/*}/nvcc" "$@" ;;
esac
WRAPPER
chmod +x "$toolkit/bin/nvcc-unquantized"

export NVCC=$toolkit/bin/nvcc-unquantized CUDA_COMPUTE_CAP=${CUDA_COMPUTE_CAP:-90} CUDARC_CUDA_VERSION=13000
export CUDA_HOME=$toolkit/targets/x86_64-linux CARGO_TARGET_DIR=$PWD/target/interop

# Builds with the given arguments, and copies each program to $out under its target's name.
collect() {
    cargo build --message-format=json-render-diagnostics "$@" |
        sed -n 's/.*"target":{[^}]*"name":"\([^"]*\)".*"executable":"\([^"]*\)".*/\1 \2/p' |
        while read -r name program; do strip -o "$out/$name" "$program"; done
}
collect --manifest-path crates/candle/Cargo.toml --features cuda --profile gpu \
    --example data_parallel --example sharded --bench feeding --bench operations --test training
collect -p anyaccel-cublas-example
