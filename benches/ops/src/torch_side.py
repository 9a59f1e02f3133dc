"""PyTorch's side of the benchmark: it answers each line of JSON with a number of seconds."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

DEVICE = sys.argv[1]


def turn_of(call: Callable[[], object], repeats: int, captured: bool) -> Any:
    def calls() -> None:
        for _ in range(repeats):
            call()

    call()
    if not captured:
        return calls
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    calls()
    graph.capture_end()
    # The graph does not keep the call's tensors.
    return lambda: (graph.replay(), call)


def clock() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    if DEVICE == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())
    group: dict[str, Any] = {}
    for request in map(json.loads, sys.stdin):
        seconds = 0.0
        if "source" in request:
            exec(request["source"], group)  # noqa: S102
        elif "call" in request:
            name, *arguments = request["call"]
            call = group[name](DEVICE, *arguments)
            turn = turn_of(call, request["repeats"], request["captured"])
        else:
            turn()
            start = clock()
            turn()
            seconds = clock() - start
        print(seconds, flush=True)


main()
