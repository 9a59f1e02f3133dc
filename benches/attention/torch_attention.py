"""Times attention in bf16 on an NVIDIA GPU, beside PyTorch's fastest for each shape.

Usage: torch_attention.py PROGRAM [SEED]

PROGRAM is the built benches/attention. Both sides replay a graph of many calls, and
the time is the median of five replays. PyTorch decodes from keys of the exact length,
in the same layout. Nothing else may use the GPU meanwhile.
Without a seed, the drawn shapes are new each time.
"""

import math
import os
import random
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

TARGET, ROUNDS, ROUND_SECONDS = 1.1, 5, 0.01
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


class Shape(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    size: int
    causal: int
    backward: int
    heads_first: int = 0
    portable: int = 0


def shapes(seed: int) -> list[Shape]:
    draw = random.Random(seed)
    fixed = [
        Shape(16, 1024, 1024, 12, 12, 64, 1, 1),
        Shape(2, 8192, 8192, 32, 8, 128, 1, 1),
        Shape(1, 16384, 16384, 16, 16, 128, 1, 1),
        Shape(4, 2048, 2048, 16, 16, 64, 0, 1),
        Shape(2, 4096, 4096, 8, 4, 256, 1, 1),
        Shape(1, 8000, 8000, 32, 8, 128, 1, 0),
        Shape(4, 256, 256, 12, 12, 64, 1, 1),
        Shape(1, 1, 1024, 12, 12, 64, 0, 0),
        Shape(1, 1, 32768, 32, 8, 128, 0, 0),
        Shape(32, 1, 4096, 32, 8, 128, 0, 0),
        Shape(4, 1, 8192, 16, 1, 256, 0, 0),
    ]
    drawn = []
    for most in [512, 512, 512, 8192, 8192, 32768, 32768, 32768]:
        keys, training = (
            draw.randint(32 if most == 512 else 1024, most),
            int(most < 32768),
        )
        batch, queries = (
            (draw.randint(1, 32 if most == 512 else 4), keys)
            if training
            else (draw.randint(1, 12), 1)
        )
        key_heads, size = draw.choice([2, 4, 8]), draw.choice([32, 64, 96, 128])
        heads = key_heads * draw.choice([1, 2, 4, 7])
        drawn.append(
            Shape(batch, queries, keys, heads, key_heads, size, training, training)
        )
    every = fixed + drawn
    return every + [one._replace(heads_first=1) for one in every if one.queries == 1]


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def time_pytorch(shape: Shape) -> float:
    def tensor(tokens: int, heads: int) -> Any:
        made = torch.randn(shape.batch, tokens, heads, shape.size, device="cuda")
        made = made.bfloat16().transpose(1, 2)
        return (made.contiguous() if shape.heads_first else made).requires_grad_(
            bool(shape.backward)
        )

    q, d_output = (tensor(shape.queries, shape.heads) for _ in range(2))
    k, v = (tensor(shape.keys, shape.key_heads) for _ in range(2))

    def call() -> None:
        output = scaled_dot_product_attention(
            q, k, v, is_causal=bool(shape.causal), enable_gqa=True
        )
        if shape.backward:
            torch.autograd.grad(output, [q, k, v], d_output)

    call()
    calls = min(math.ceil(ROUND_SECONDS / seconds(call)), 100)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(calls):
        call()
    graph.capture_end()
    rounds = [seconds(graph.replay) for _ in range(1 + ROUNDS)]
    return statistics.median(rounds[1:]) / calls


def fastest_pytorch(shape: Shape) -> tuple[float, str]:
    times = []
    for name, backend in BACKENDS.items():
        try:
            with sdpa_kernel(backend), torch.cuda.stream(torch.cuda.Stream()):
                times.append((time_pytorch(shape), name))
        except RuntimeError as refusal:
            print(f"  PyTorch's {name} refuses {shape}: {str(refusal)[:60]}")
    return min(times)


def time_ours(program: str, shape: list[Shape], **settings: str) -> list[list[float]]:
    command = [program, *(",".join(map(str, sizes)) for sizes in shape)]
    output = subprocess.check_output(command, env=os.environ | settings, text=True)
    return [[float(word) for word in line.split()] for line in output.splitlines()]


def main(program: str, seed: str = "") -> bool:
    warnings.simplefilter("ignore")
    seed = seed or str(random.randrange(10**6))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, seed {seed}")
    every = shapes(int(seed))
    ours = time_ours(program, every)
    alone = time_ours(program, every, ANYACCEL_CUDNN_LIBRARY="off")
    portable = time_ours(program, [one._replace(portable=1) for one in every])
    print(*Shape._fields, sep=",")
    met = True
    for shape, (fast, first), (own, _), (plain, _) in zip(
        every, ours, alone, portable, strict=True
    ):
        theirs, name = fastest_pytorch(shape)
        met &= fast / theirs <= TARGET
        print(
            f"{','.join(map(str, shape)):30} {fast * 1e6:9.1f} µs, {name} {theirs * 1e6:9.1f} µs,"
            f" ratio {fast / theirs:.2f}{'' if fast / theirs <= TARGET else ' MISSED'};"
            f" without cuDNN {own / theirs:.2f}; portable {plain / theirs:.2f};"
            f" first call {first:.2f} s",
            flush=True,
        )
    return met


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
