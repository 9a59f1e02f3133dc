"""PyTorch's side of its table. Without a GPU, only the rows that need none are run."""

import tempfile
from pathlib import Path

import torch
from rows import row
from torch import cuda
from torch.utils.data import DataLoader

GPU = cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
MIB = 1 << 20


def allocate(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=DEVICE)


def counting(*shape: int) -> torch.Tensor:
    return torch.arange(
        torch.Size(shape).numel(), dtype=torch.float32, device=DEVICE
    ).view(shape)


row("torch.cuda.is_available()")(cuda.is_available)
row("torch.cuda.device_count()")(cuda.device_count)
row('torch.device("cuda:0")', GPU)(lambda: str(torch.device("cuda:0")))
row("temperature()", GPU)(lambda: [cuda.temperature(), cuda.power_draw() / 1000])


@row("torch.cuda.set_device(local_rank)", GPU)
def set_device() -> object:
    cuda.set_device(0)
    return cuda.current_device()


@row("get_device_properties()", GPU)
def properties() -> object:
    card = cuda.get_device_properties()
    return [
        card.name,
        f"sm_{card.major}{card.minor}",
        card.total_memory,
        cuda.mem_get_info()[1],
    ]


@row("torch.cuda.device(d)", GPU)
def device_context() -> object:
    with cuda.device(0):
        return cuda.current_device()


@row("memory_allocated()", GPU)
def allocated() -> object:
    _kept = allocate(1000)
    allocate(4096)
    before = [cuda.memory_allocated(), cuda.max_memory_allocated()]
    cuda.reset_peak_memory_stats()
    return [*before, cuda.max_memory_allocated()]


@row("empty_cache()", GPU)
def empty_cache() -> object:
    allocate(64 * MIB)
    was_cached = cuda.memory_reserved() >= 64 * MIB
    cuda.empty_cache()
    return [was_cached, cuda.memory_reserved()]


@row("memory_snapshot()", GPU)
def snapshot() -> object:
    _kept = allocate(MIB)
    blocks = [
        block for segment in cuda.memory_snapshot() for block in segment["blocks"]
    ]
    return [block["size"] for block in blocks if block["state"] == "active_allocated"]


@row("expandable_segments:True", GPU)
def expandable() -> object:
    halves = [allocate(100 * MIB), allocate(100 * MIB)]
    halves.clear()
    held = cuda.memory_reserved()
    _both = allocate(200 * MIB)
    return cuda.memory_reserved() - held


@row("set_per_process_memory_fraction", GPU)
def limit() -> object:
    def is_refused(mib: int) -> bool:
        try:
            allocate(mib * MIB)
        except cuda.OutOfMemoryError:
            return True
        return False

    cuda.set_per_process_memory_fraction(1024 * MIB / cuda.mem_get_info()[1])
    return [is_refused(900), is_refused(1100)]


@row("torch.cuda.Stream(priority=p)", GPU)
def pooled() -> object:
    first, pool_size = cuda.Stream(priority=-1), 1
    while cuda.Stream(priority=-1) != first:
        pool_size += 1
    return [first.priority, pool_size]


@row("torch.cuda.stream(s)", GPU)
def stream_context() -> object:
    side = cuda.Stream()
    with cuda.stream(side):
        within = cuda.current_stream()
    return [within == side, cuda.current_stream() == cuda.default_stream()]


@row("current_stream()", GPU)
def current_stream() -> object:
    side, at_first = cuda.Stream(), cuda.current_stream()
    cuda.set_stream(side)
    afterwards = cuda.current_stream()
    cuda.set_stream(cuda.default_stream())
    return [at_first == cuda.default_stream(), afterwards == side]


@row("ExternalStream(s.cuda_stream)", GPU)
def external() -> object:
    side = cuda.Stream()
    return cuda.ExternalStream(side.cuda_stream).cuda_stream == side.cuda_stream


@row("s.wait_stream(t)", GPU)
def crossing() -> object:
    side = cuda.Stream()
    with cuda.stream(side):
        written = torch.zeros(16 * MIB, device=DEVICE).fill_(7)
    cuda.current_stream().wait_stream(side)
    cuda.current_stream().wait_event(side.record_event())
    written.record_stream(cuda.current_stream())
    read = written[-1:].clone()
    del written
    return read.tolist()


@row("e.query()", GPU)
def events() -> object:
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    start.record()
    torch.zeros(16 * MIB, device=DEVICE)
    end.record()
    end.synchronize()
    return [end.query(), start.elapsed_time(end) > 0]


@row("torch.cuda.synchronize()", GPU)
def synchronize() -> object:
    side = cuda.Stream()
    with cuda.stream(side):
        torch.zeros(16 * MIB, device=DEVICE)
    cuda.synchronize()
    return side.query()


@row("torch.empty")
def tensors() -> object:
    empty, zeros = torch.empty(3, device=DEVICE), torch.zeros(2, device=DEVICE)
    return [len(empty), zeros.tolist(), torch.tensor([1, 2]).to(DEVICE).cpu().tolist()]


@row("t.pin_memory()", GPU)
def pinned() -> object:
    return torch.tensor([1, 2]).pin_memory().to(DEVICE, non_blocking=True).tolist()


@row("DataLoader(pin_memory=True)")
def loader() -> object:
    batches = DataLoader([0, 0, 1, 1, 2, 2], batch_size=2, pin_memory=GPU)
    return [batch.to(DEVICE).tolist() for batch in batches]


@row("static_input.copy_(next(batches))")
def static_input() -> object:
    batches = iter(DataLoader([0, 0, 1, 1, 2, 2], batch_size=2))
    static = torch.empty(2, device=DEVICE)
    static.copy_(next(batches))
    static.copy_(next(batches))
    return static.tolist()


@row("t.__dlpack__()")
def dlpack() -> object:
    tensor = torch.tensor([1, 2], device=DEVICE)
    back = torch.from_dlpack(tensor.__dlpack__())
    return [
        back.data_ptr() == tensor.data_ptr(),
        back.tolist(),
        tensor.__dlpack_device__(),
    ]


@row("torch.cuda.graph(g)", GPU)
def graph() -> object:
    source, output = torch.ones(1, device=DEVICE), torch.zeros(1, device=DEVICE)
    step = cuda.CUDAGraph()
    with cuda.graph(step):
        output.copy_(source)
    after_the_capture = output.tolist()
    source.fill_(2)
    step.replay()
    return [after_the_capture, output.tolist()]


@row("torch.cuda.graph(g, pool=handle)", GPU)
def graph_pool() -> object:
    pool, graphs, addresses = (
        cuda.graph_pool_handle(),
        [cuda.CUDAGraph(), cuda.CUDAGraph()],
        [],
    )
    for step in graphs:
        with cuda.graph(step, pool=pool):
            addresses.append(allocate(64 * MIB).zero_().data_ptr())
    return addresses[0] == addresses[1]


@row("a @ b")
def products() -> object:
    a, b = counting(2, 3), counting(3, 4)
    results = [a @ b, a @ counting(4, 3).T, torch.addmm(counting(4), a, b)]
    return [result.flatten().tolist() for result in results]


@row("torch.baddbmm")
def batched() -> object:
    a, b, c = counting(2, 2, 3), counting(2, 3, 4), counting(2, 2, 4)
    return torch.baddbmm(c, a, b, alpha=2, beta=3).flatten().tolist()


@row("torch.mm(a, b, out_dtype=torch.float32)", GPU)
def wide_output() -> object:
    ones = torch.ones(1, 257, dtype=torch.bfloat16, device=DEVICE)
    return torch.mm(ones, ones.T, out_dtype=torch.float32).flatten().tolist()


@row("allow_tf32", GPU)
def tf32() -> object:
    ones, sums = torch.ones(256, 256, device=DEVICE), []
    for allowed in (False, True):
        torch.backends.cuda.matmul.allow_tf32 = allowed
        sums.append(((ones + 1 / 4096) @ ones)[0, 0].item())
    return sums


@row("record_function")
def trace() -> object:
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with profile, torch.profiler.record_function("forward"):
        torch.zeros(4, device=DEVICE).tolist()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        return '"forward"' in Path(folder, "trace.json").read_text()
