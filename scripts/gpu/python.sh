#!/usr/bin/env bash
# Checks the example Python extension on one NVIDIA GPU, from the folder $1 that scripts/gpu/build filled.
# Needs PyTorch and CuPy.
set -uo pipefail

export PYTHONPATH=$(realpath "${1:?usage: python.sh FOLDER}")/python PYTHONUNBUFFERED=1 ANYACCEL_DEVICE=cuda
cd "$(dirname "$0")/../../examples/python"
failed=0

# Streams that share a hardware queue run in order, which would hide a missing wait.
# The tests wrap streams in a way that CuPy 14 warns about.
CUDA_DEVICE_MAX_CONNECTIONS=32 timeout 120 python3 -X faulthandler -W ignore::DeprecationWarning -m unittest tests/test_gpu.py || failed=1
timeout 120 python3 feeding.py || failed=1
timeout 120 python3 operations.py cuda || failed=1
exit $failed
