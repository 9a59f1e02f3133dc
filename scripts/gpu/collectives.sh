#!/usr/bin/env bash
# Checks collectives on one NVIDIA GPU. Needs PyTorch with its NCCL, and Open MPI's mpirun.
# Usage: collectives.sh [trouble|recovery|results|training|timing]...
# PROGRAMS names a folder with `ranks` and `train`, built elsewhere.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [ -z "${PROGRAMS:-}" ]; then
    cargo build --release -p anyaccel-ranks -p anyaccel --bin ranks --example train
    PROGRAMS=target/release/examples
    cp target/release/ranks "$PROGRAMS"
fi
exec python3 scripts/gpu/collectives.py "$PROGRAMS" "$@"
