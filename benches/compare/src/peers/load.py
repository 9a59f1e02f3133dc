"""For each line of input, loads a safetensors file onto the GPU, and prints the seconds that the quickest way took."""

import inspect
import sys
import time

import torch
from safetensors.torch import load_file


def seconds(**options: str) -> float:
    start = time.perf_counter()
    weights = load_file(sys.argv[1], device="cuda", **options)
    torch.cuda.synchronize()
    took = time.perf_counter() - start
    del weights
    return took


has_backends = "backend" in inspect.signature(load_file).parameters
for _ in sys.stdin:
    print(
        min(seconds(), seconds(backend="pread")) if has_backends else seconds(),
        flush=True,
    )
