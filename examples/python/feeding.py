"""Feeds PyTorch batches of 64 MiB on a GPU: by the Rust loader, and by `pin_memory()` and a copy.

A round feeds 96 batches out of ordinary memory to a step that sums each. Both sides run at the best
of several settings, in alternation, and the figures are medians. The loader fills most of the link,
so the ratio depends on how near PyTorch's threads come to that on the host at hand.
"""

import functools
import os
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from anyaccel_loader import Dataset

SHAPE = (4096, 4096)
BATCH_BYTES = 64 << 20
# 1 GiB in all, which no processor's cache holds.
BATCHES = 16
ORDER = list(range(BATCHES)) * 6
ROUNDS = 7
# Workers that pin ahead, and the number that the cores are divided by for each pinning.
PEER_SETTINGS = [(0, 1), (0, 2), (1, 1), (2, 2), (4, 4), (8, 8), (16, 16)]

Feed = Callable[[], Iterator[torch.Tensor]]


def load(dataset: Dataset, workers: int | None) -> Iterator[torch.Tensor]:
    return map(torch.from_dlpack, dataset.load(ORDER, device="cuda", workers=workers))


def pin_ahead(data: torch.Tensor, workers: int) -> Iterator[torch.Tensor]:
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[torch.Tensor]] = deque()
        for index in ORDER:
            pending.append(pool.submit(data[index].pin_memory))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def pin_and_copy(
    data: torch.Tensor, copies: torch.cuda.Stream, workers: int, threads: int
) -> Iterator[torch.Tensor]:
    """Pins in the loop, or ahead on `workers` threads. Each pinning uses `threads` more."""
    torch.set_num_threads(threads)
    in_the_loop = (data[index].pin_memory() for index in ORDER)
    compute = torch.cuda.current_stream()
    for pinned in pin_ahead(data, workers) if workers else in_the_loop:
        with torch.cuda.stream(copies):
            batch = pinned.to("cuda", non_blocking=True)
        compute.wait_stream(copies)
        batch.record_stream(compute)
        yield batch


def speed(feed: Feed, expected: list[int]) -> float:
    """In GB/s, from starting the feed to the end of the last step, which sums its batch."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    sums = torch.stack([batch.sum(dtype=torch.int32) for batch in feed()]).tolist()
    seconds = time.perf_counter() - start
    if sums != expected:
        raise SystemExit("a batch arrived with wrong values")
    return len(ORDER) * BATCH_BYTES / seconds / 1e9


def compare(data: torch.Tensor, dataset: Dataset) -> None:
    sums = [int(batch.sum(dtype=torch.int32)) for batch in data]
    measure = functools.partial(speed, expected=[sums[index] for index in ORDER])
    cores, copies = len(os.sched_getaffinity(0)), torch.cuda.Stream()
    print(f"{torch.cuda.get_device_name()}, {cores} cores, PyTorch {torch.__version__}")

    def fastest(feeds: dict[str, Feed]) -> tuple[str, Feed]:
        speeds = {
            name: max(measure(feed) for _ in range(2)) for name, feed in feeds.items()
        }
        for name, tried in speeds.items():
            print(f"  trying {name}: {tried:.1f} GB/s")
        return max(feeds.items(), key=lambda named: speeds[named[0]])

    loaders: dict[str, Feed] = {
        f"Rust loader, {workers or 'default'} workers": functools.partial(
            load, dataset, workers
        )
        for workers in (None, max(cores // 2, 1), min(cores, 64))
    }
    peers: dict[str, Feed] = {}
    for workers, share in PEER_SETTINGS:
        threads = max(cores // share, 1)
        name = f"pin_memory, {workers} workers, {threads} threads"
        peers[name] = functools.partial(pin_and_copy, data, copies, workers, threads)
    feeds = dict([fastest(loaders), fastest(peers)])

    pinned = data[0].pin_memory()
    bound = (pinned.to("cuda", non_blocking=True) for _ in ORDER)
    print(f"  the link alone: {speed(lambda: bound, [sums[0]] * len(ORDER)):.1f} GB/s")

    # The first round warms up.
    rounds = [[measure(feed) for feed in feeds.values()] for _ in range(ROUNDS + 1)][1:]
    columns = [*zip(*rounds, strict=True), [ours / theirs for ours, theirs in rounds]]
    names = [*(f"{name}, GB/s" for name in feeds), "ratio"]
    for name, column in zip(names, columns, strict=True):
        print(
            f"{name}: {statistics.median(column):.2f} ({min(column):.2f} to {max(column):.2f})"
        )

    # torchrun gives each rank one thread unless it is told otherwise. That is slow, so it gets few rounds.
    loader = next(iter(feeds.values()))
    alone = functools.partial(pin_and_copy, data, copies, 0, 1)
    pairs = [(measure(loader), measure(alone)) for _ in range(3)]
    slow = statistics.median(theirs for _, theirs in pairs)
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    print(f"pin_memory on 1 thread, of 3 rounds: {slow:.2f} GB/s, ratio {ratio:.2f}")


def main() -> None:
    data = np.random.default_rng(0).integers(
        100, size=(BATCHES, *SHAPE), dtype=np.int32
    )
    with tempfile.NamedTemporaryFile() as file:
        data.tofile(file.name)
        os.fsync(file.fileno())
        compare(torch.from_numpy(data), Dataset(file.name, "int32", SHAPE))


if __name__ == "__main__":
    main()
