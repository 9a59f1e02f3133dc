"""PyTorch's side of the benchmark: it answers each line of JSON with a number of seconds."""

import itertools
import json
import math
import statistics
import sys
import time
from typing import Any

import torch

IS_CPU = sys.argv[1] == "cpu"


def uniform(*sizes: int) -> torch.Tensor:
    if not IS_CPU:
        return torch.empty(sizes, dtype=torch.bfloat16, device="cuda").uniform_(-1, 1)
    # Repeating a block is far quicker than drawing every number.
    count = math.prod(sizes)
    block = torch.empty(min(count, 1 << 20)).uniform_(-1, 1)
    return block.repeat(-(-count // len(block)))[:count].view(sizes)


def factors(shape: dict[str, Any]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """`a`, and the copies of `b`."""
    m, n, k = shape["sizes"]
    batch = [shape["batches"]] if shape["batches"] > 1 else []
    a, b = (
        uniform(copies, *batch, columns, rows).mT
        if transposed
        else uniform(copies, *batch, rows, columns)
        for (copies, rows, columns), transposed in zip(
            [(1, m, k), (shape["copies"], k, n)], shape["transposed"], strict=True
        )
    )
    return a[0], list(b)


class OnCpu:
    """One product in `f32`, into an output that is already allocated."""

    def __init__(self, shape: dict[str, Any], repeats: int) -> None:
        self.a, copies = factors(shape)
        self.copies = itertools.cycle(copies)
        self.c = uniform(*self.a.shape[:-1], shape["sizes"][1])
        self.term = self.c if shape["accumulates"] else None
        if shape["has_bias"]:
            self.term = uniform(shape["sizes"][1])
        self.repeats = repeats

    def run(self, count: int) -> float:
        a, c, term = self.a, self.c, self.term
        multiply = torch.bmm if a.dim() == 3 else torch.mm
        add = torch.baddbmm if a.dim() == 3 else torch.addmm
        start = time.perf_counter()
        for b in itertools.islice(self.copies, count):
            if term is None:
                multiply(a, b, out=c)
            else:
                add(term, a, b, out=c)
        return time.perf_counter() - start

    def turn(self) -> float:
        # Its threads are slow for a while after their sleep.
        self.run(max(self.repeats // 2, 2))
        seconds = self.run(self.repeats) / self.repeats
        # OpenMP's threads spin for a while, which would slow the other side.
        time.sleep(0.025)
        return seconds


class OnGpu:
    """A graph of one product, through whichever of PyTorch's two libraries is faster for it."""

    def __init__(self, shape: dict[str, Any], repeats: int) -> None:
        self.a, [self.b] = factors(shape)
        self.bias = uniform(shape["sizes"][1]).zero_() if shape["has_bias"] else None
        self.is_wide = shape["is_wide"]
        self.repeats = repeats
        graphs = [self.capture(library) for library in ["cublas", "cublaslt"]]
        rounds = [[self.time(graph) for graph in graphs] for _ in range(3)]
        medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
        self.graph = graphs[medians.index(min(medians))]

    def run(self) -> torch.Tensor:
        if self.bias is not None:
            return torch.addmm(self.bias, self.a, self.b)
        return (
            torch.mm(self.a, self.b, out_dtype=torch.float32)
            if self.is_wide
            else self.a @ self.b
        )

    def capture(self, library: str) -> torch.cuda.CUDAGraph:
        torch.backends.cuda.preferred_blas_library(library)
        self.run()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        for _ in range(self.repeats):
            self.run()
        graph.capture_end()
        return graph

    def time(self, graph: torch.cuda.CUDAGraph) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / self.repeats

    def turn(self) -> float:
        return self.time(self.graph)


def call_time() -> float:
    torch.backends.cuda.preferred_blas_library("cublas")
    a, c, rounds = uniform(64, 64), uniform(64, 64), []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            torch.mm(a, a, out=c)
        rounds.append((time.perf_counter() - start) / 200)
    return statistics.median(rounds)


def main() -> None:
    if not IS_CPU:
        torch.cuda.set_stream(torch.cuda.Stream())
    for request in map(json.loads, sys.stdin):
        if isinstance(request, dict):
            side = OnCpu if IS_CPU else OnGpu
            prepared: OnCpu | OnGpu = side(request["shape"], request["repeats"])
            print(0, flush=True)
        else:
            print(call_time() if request == "call" else prepared.turn(), flush=True)


main()
