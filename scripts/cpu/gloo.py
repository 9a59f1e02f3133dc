"""Prints with PyTorch's gloo what `ranks timing-on-the-host` prints with anyaccel."""

import statistics
import time

import torch
import torch.distributed as dist

ROUNDS = 7


def median(data: torch.Tensor, waits: bool) -> float:
    # Fewer than the others make, as each takes far longer.
    calls = min(max((4 << 20) // data.nbytes, 1), 10)
    times = []
    for _ in range(ROUNDS + 1):
        dist.barrier()
        start = time.perf_counter()
        queued = [dist.all_reduce(data, async_op=not waits) for _ in range(calls)]
        for work in filter(None, queued):
            work.wait()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times[1:])


def main() -> None:
    dist.init_process_group("gloo")
    for size in (1 << power for power in range(12, 27, 2)):
        data = torch.zeros(size // 4)
        waited, queued = median(data, True), median(data, False)
        if dist.get_rank() == 0:
            print(f"time {size} {waited:.2f} {queued:.2f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
