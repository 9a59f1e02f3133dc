"""The side of `torch.distributed`, on two ranks under torchrun."""

import functools
import os

import rows
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DistributedSampler

dist.init_process_group("gloo")
RANK = dist.get_rank()
VARIABLES = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"]
row = functools.partial(rows.row, show=RANK == 1)

row("torchrun --nproc-per-node 2")(lambda: [os.environ[name] for name in VARIABLES])
row("init_process_group()")(lambda: [RANK, dist.get_world_size()])
row("DistributedSampler")(lambda: len(DistributedSampler(range(8))))


@row("all_reduce(t, async_op=True)")
def all_reduce() -> object:
    data = torch.tensor([RANK + 1])
    dist.all_reduce(data, async_op=True).wait()
    return data.tolist()


@row("new_group")
def new_group() -> object:
    alone = [dist.new_group([0]), dist.new_group([1])][RANK]
    return [alone.rank(), alone.size()]


@row("init_device_mesh")
def mesh() -> object:
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    return [mesh["dp"].size(), mesh["tp"].get_local_rank()]


@row("flat.split(sizes)")
def flat() -> object:
    flat = torch.zeros(3)
    parts = flat.split([1, 2])
    parts[1].fill_(1)
    dist.all_reduce(flat)
    return [part.tolist() for part in parts]


@row("all_to_all_single")
def all_to_all() -> object:
    data, own = torch.arange(3.0) + 10 * RANK, RANK + 1
    even, uneven = torch.empty(2), torch.empty(2 * own)
    dist.all_to_all_single(even, data[:2])
    dist.all_to_all_single(uneven, data, [own, own], [1, 2])
    return [even.tolist(), uneven.tolist()]


@row("batch_isend_irecv")
def exchange() -> object:
    own, other = torch.tensor([RANK + 5.0]), torch.empty(1)
    both = [
        dist.P2POp(dist.isend, own, 1 - RANK),
        dist.P2POp(dist.irecv, other, 1 - RANK),
    ]
    for work in dist.batch_isend_irecv(both):
        work.wait()
    return other.tolist()


@row("TORCH_FR_BUFFER_SIZE")
def flight_recorder() -> object:
    return b"all_reduce" in torch._C._distributed_c10d._dump_fr_trace_json()


@row("TORCH_DISTRIBUTED_DEBUG=DETAIL")
def mismatch() -> object:
    try:
        dist.all_reduce(torch.zeros(RANK + 1))
    except RuntimeError:
        return True
    return False


dist.destroy_process_group()
