"""Times each call of the extension beside PyTorch's own way, at small, odd and large sizes.

The sides take turns, and each turn ends when its work has run.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import anyaccel_loader
import torch

PAIRS = 9
BATCHES = 8
# On the CPU, the seconds for which the threads of the other side may go on spinning.
WARM_UP = 0.03
# The least and the most bytes of an array, and the calls in a turn.
SIZES = [(4 << 10, 32 << 10, 200), (512 << 10, 8 << 20, 10), (64 << 20, 96 << 20, 1)]

Call = Callable[[], torch.Tensor]


def row(work: str, ours: Call, peer: Call, calls: int) -> None:
    result = ours()
    if not torch.equal(result, peer()):
        raise SystemExit(f"{work}: the two results differ")

    def turn(call: Call) -> float:
        warm = time.perf_counter() + (0 if result.is_cuda else WARM_UP)
        while time.perf_counter() < warm:
            call()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if result.is_cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / calls

    pairs = []
    for index in range(PAIRS):
        times = {
            side: turn(side) for side in ((ours, peer) if index % 2 else (peer, ours))
        }
        pairs.append((times[ours], times[peer], times[ours] / times[peer]))
    first, second, ratio = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"| {work} | {len(result)} | {first:.1f} µs | {second:.1f} µs | {ratio:.2f} |"
    )


def compare(device: str, length: int, calls: int) -> None:
    data = torch.arange(BATCHES * length, dtype=torch.int32).view(BATCHES, length)
    tensor = data[0].to(device, copy=True)
    array = anyaccel_loader.from_dlpack(tensor)
    row(
        "Take a tensor, and give it back",
        lambda: torch.from_dlpack(anyaccel_loader.from_dlpack(tensor)),
        lambda: torch.from_dlpack(torch.from_dlpack(tensor)),
        calls,
    )
    row(
        "Copy, and hand over",
        lambda: torch.from_dlpack(array.copy()),
        lambda: torch.from_dlpack(tensor.clone()),
        calls,
    )

    with tempfile.NamedTemporaryFile() as file, ThreadPoolExecutor(1) as background:
        data.numpy().tofile(file.name)
        dataset = anyaccel_loader.Dataset(file.name, "int32", [length])

        def load() -> torch.Tensor:
            return [*map(torch.from_dlpack, dataset.load(device=device))][-1]

        def move() -> torch.Tensor:
            return [*background.map(lambda each: each.to(device, copy=True), data)][-1]

        row(f"Load {BATCHES} batches in the background", load, move, calls // 10 + 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--seed", type=int, default=random.getrandbits(32))
    options = parser.parse_args()
    print(f"{options.device}, PyTorch {torch.__version__}, seed {options.seed}\n")
    print("| Work | Elements of i32 | Extension | PyTorch | Ratio |")
    print("|---|---|---|---|---|")
    draw = random.Random(options.seed)
    for least, most, calls in SIZES:
        compare(options.device, draw.randrange(least, most) // 4 | 1, calls)


if __name__ == "__main__":
    main()
