#!/usr/bin/env bash
# Builds the programs that burn.sh runs, for CUDA 13 with fusion and for the CPU, into the folder $1. No GPU is needed.
# It also checks the build for ROCm, without fusion.
set -euo pipefail

mkdir -p "${1:?usage: build-burn.sh FOLDER}"
out=$(realpath "$1")
cd "$(dirname "$0")/../.."
export CARGO_TARGET_DIR=$PWD/target/burn-gpu CUDARC_CUDA_VERSION=13000
cd crates/burn/gpu

cargo build --profile gpu --features cuda,fusion,flex --bins --test training --message-format=json-render-diagnostics |
    sed -n 's/.*"target":{[^}]*"name":"\([^"]*\)".*"executable":"\([^"]*\)".*/\1 \2/p' |
    while read -r name program; do cp "$program" "$out/burn_$name"; done

# `cargo clippy` would lint only this folder's crate.
RUSTC_WRAPPER=$(rustc --print sysroot)/bin/clippy-driver CLIPPY_ARGS=-Dwarnings cargo check --features rocm
