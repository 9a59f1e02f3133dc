"""Prints with torch.distributed what `ranks results` and `ranks timing` print with anyaccel."""

import statistics
import sys
import time

import torch
import torch.distributed as dist

SHARE = 1031
ROUNDS = 7
TYPES = {
    "i8": torch.int8,
    "u8": torch.uint8,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
REDUCTIONS = {
    "sum": dist.ReduceOp.SUM,
    "product": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "average": dist.ReduceOp.AVG,
}


def each_operation(type_name: str) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    whole, last = SHARE * size, size - 1

    def make(length: int) -> torch.Tensor:
        i = torch.arange(length)
        return (
            ((i * (2 * rank + 1) + i // 5 + i // 7 * rank) % 4)
            .to(TYPES[type_name])
            .cuda()
        )

    def show(name: str, output: torch.Tensor) -> None:
        weighted = output.cpu().double() * torch.arange(1, len(output) + 1)
        sys.stdout.write(
            f"result {rank} {type_name} {name} {weighted.sum().item():.2f}\n"
        )
        sys.stdout.flush()

    for name, reduction in REDUCTIONS.items():
        everywhere, at_root, part = make(SHARE), make(SHARE), make(SHARE)
        dist.all_reduce(everywhere, reduction)
        dist.reduce(at_root, last, reduction)
        dist.reduce_scatter_tensor(part, make(whole), reduction)
        show(f"all_reduce-{name}", everywhere)
        show(f"reduce-{name}", at_root)
        show(f"reduce_scatter-{name}", part)
        flat = make(whole)
        dist.reduce_scatter_tensor(flat.chunk(size)[rank], flat, reduction)
        show(f"reduce_scatter_in_place-{name}", flat.chunk(size)[rank])

    copy, gathered, traded = make(SHARE), make(whole), make(whole)
    dist.broadcast(copy, last)
    dist.all_gather_into_tensor(gathered, make(SHARE))
    dist.all_to_all_single(traded, make(whole))
    show("broadcast", copy)
    show("all_gather", gathered)
    show("all_to_all", traded)

    flat, at_root, dealt = make(whole), make(whole), make(SHARE)
    dist.all_gather_into_tensor(flat, flat.chunk(size)[rank])
    dist.gather(make(SHARE), list(at_root.chunk(size)) if rank == last else None, last)
    dist.scatter(dealt, list(make(whole).chunk(size)) if rank == last else None, last)
    show("all_gather_in_place", flat)
    show("gather", at_root)
    show("scatter", dealt)

    sent = [(2 * rank + peer + 1) % 3 * SHARE for peer in range(size)]
    received = [(2 * peer + rank + 1) % 3 * SHARE for peer in range(size)]
    uneven = make(sum(received))
    dist.all_to_all_single(uneven, make(sum(sent)), received, sent)
    show("all_to_all_uneven", uneven)

    own, passed = make(SHARE), make(SHARE)
    ring = [
        dist.P2POp(dist.isend, own, (rank + 1) % size),
        dist.P2POp(dist.irecv, passed, (rank + last) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    show("ring", passed)
    if rank == 0:
        dist.send(own, last)
    elif rank == last:
        dist.recv(own, 0)
    show("send", own)


def timing() -> None:
    token = torch.zeros(1, dtype=torch.int32, device="cuda")
    for size in (1 << power for power in range(12, 27, 2)):
        data = torch.zeros(size // 4, device="cuda")
        calls = 10 if size <= 1 << 20 else 2
        whole, host = [], []
        for _ in range(ROUNDS + 1):
            dist.all_reduce(token)
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                dist.all_reduce(data)
            host.append((time.perf_counter() - start) / calls * 1e6)
            torch.cuda.synchronize()
            whole.append((time.perf_counter() - start) / calls * 1e6)
        if dist.get_rank() == 0:
            print(
                f"time {size} {statistics.median(whole[1:]):.1f} {statistics.median(host[1:]):.1f}",
                flush=True,
            )


def main() -> None:
    if sys.argv[1] == "timing":
        sys.stdin.readline()
        torch.zeros(1, device="cuda").item()
        print("open", flush=True)
    dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
    if sys.argv[1] == "timing":
        timing()
    else:
        for type_name in TYPES:
            each_operation(type_name)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
