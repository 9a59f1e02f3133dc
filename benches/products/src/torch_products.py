"""PyTorch's side of the benchmark: it answers each line of JSON with a number of seconds."""

import json
import statistics
import sys
import time
from typing import Any

import torch


def uniform(*sizes: int) -> torch.Tensor:
    return torch.empty(sizes, dtype=torch.bfloat16, device="cuda").uniform_(-1, 1)


class Prepared:
    """A graph of one product, through whichever of PyTorch's two libraries is faster for it."""

    def __init__(self, shape: dict[str, Any], repeats: int) -> None:
        m, n, k = shape["sizes"]
        batch = [shape["batches"]] if shape["batches"] > 1 else []
        self.a, self.b = (
            uniform(*batch, columns, rows).mT
            if transposed
            else uniform(*batch, rows, columns)
            for (rows, columns), transposed in zip(
                [(m, k), (k, n)], shape["transposed"], strict=True
            )
        )
        self.bias = uniform(n).zero_() if shape["has_bias"] else None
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
    torch.cuda.set_stream(torch.cuda.Stream())
    for request in map(json.loads, sys.stdin):
        if isinstance(request, dict):
            prepared = Prepared(request["shape"], request["repeats"])
        print(
            call_time() if request == "call" else prepared.time(prepared.graph),
            flush=True,
        )


main()
