"""PyTorch's side of the rows that move data, on the device that is the argument.

Each line of input is JSON. A list has the bytes of the arrays, an object is a case to
run once, whose checksum is the answer, and a number is how many calls of it to time.
"""

import json
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

DEVICE = torch.device(sys.argv[1])
IS_GPU = DEVICE.type != "cpu"
# As in `rows/data/ours.rs`.
PERIOD, WINDOWS, WINDOW, BATCHES, DEPTH = 65_521, 16, 4096, 8, 2
# For the work that anyaccel also does on a thread of its own.
BACKGROUND = ThreadPoolExecutor(1)

Call = Callable[[], torch.Tensor]


def pattern(size: int, device: torch.device) -> torch.Tensor:
    index = torch.arange(PERIOD, device=device)
    period = (index * index % PERIOD % 61 + 1).to(torch.uint8)
    # Whole elements of any type.
    return period.repeat((size // PERIOD // 8 + 1) * 8)


def checksum(result: torch.Tensor) -> int:
    data = result.view(-1).view(torch.uint8)
    starts = (len(data) * window // WINDOWS for window in range(WINDOWS))
    sample = torch.cat([data[start : start + WINDOW] for start in starts]).cpu().long()
    return int((sample * torch.arange(1, len(sample) + 1)).sum())


def view(array: torch.Tensor, layout: dict[str, Any]) -> torch.Tensor:
    slices = tuple(slice(*each) for each in layout["slices"])
    return array.view(layout["shape"])[slices].permute(layout["axes"])


class Arrays:
    def __init__(self, on_device: int, on_host: int) -> None:
        self.src = pattern(on_device, DEVICE)
        self.host_src = pattern(on_host, torch.device("cpu"))
        self.dst = torch.empty_like(self.src)
        self.host_dst = torch.empty_like(self.host_src)
        self.pinned_src, self.pinned_dst = (
            each.pin_memory() if IS_GPU else each.clone()
            for each in (self.host_src, self.host_dst)
        )

    def prepare(self, case: dict[str, Any]) -> tuple[Call, torch.Tensor | None]:
        """The call, and the array that it writes unless it makes a new one."""
        dtype, operation = getattr(torch, case["element"]["dtype"]), case["operation"]
        src, host_src, pinned_src = (
            each[: case["src_bytes"]].view(dtype)
            for each in (self.src, self.host_src, self.pinned_src)
        )
        dst, host_dst, pinned_dst = (
            each[: case["dst_bytes"]].view(dtype)
            for each in (self.dst, self.host_dst, self.pinned_dst)
        )
        if isinstance(operation, dict):
            to = view(dst, operation["Strided"]["to"])
            source = view(src, operation["Strided"]["from"])
            return lambda: to.copy_(source), dst
        fields = case["element"]["size"] // dtype.itemsize
        if operation == "Fill" and fields > 1:
            rows = dst.view(-1, fields)
            element = src[:fields].expand_as(rows)
            return lambda: rows.copy_(element), dst
        value, count = src[0].item(), len(dst)

        def feed() -> torch.Tensor:
            ahead: deque[Future[torch.Tensor]] = deque()
            for _ in range(BATCHES):
                ahead.append(BACKGROUND.submit(host_src.to, DEVICE, copy=True))
                if len(ahead) > DEPTH:
                    ahead.popleft().result()
            return ahead[-1].result()

        def in_background(to: torch.Tensor, source: torch.Tensor) -> Call:
            return lambda: BACKGROUND.submit(to.copy_, source).result()

        calls: dict[str, tuple[Call, torch.Tensor | None]] = {
            "Fill": (lambda: dst.fill_(value), dst),
            "Zeroed": (lambda: torch.zeros(count, dtype=dtype, device=DEVICE), None),
            "CopyFrom": (lambda: dst.copy_(src), dst),
            "CloneTo": (src.clone, None),
            "CloneToCpu": (lambda: src.to("cpu", copy=True), None),
            "Upload": (lambda: dst.copy_(host_src), dst),
            "Download": (lambda: host_dst.copy_(src), host_dst),
            "FromSlice": (lambda: host_src.to(DEVICE, copy=True), None),
            "ToVec": (lambda: src.to("cpu", copy=True), None),
            "UploadPinned": (lambda: dst.copy_(pinned_src, True), dst),
            "DownloadPinned": (lambda: pinned_dst.copy_(src, True), pinned_dst),
            "UploadOwned": (in_background(dst, host_src), dst),
            "DownloadOwned": (in_background(host_dst, src), host_dst),
            "Prefetch": (feed, None),
        }
        return calls[operation]


def repeat(call: Call, count: int) -> torch.Tensor:
    for _ in range(count):
        result = call()
    if IS_GPU:
        torch.cuda.synchronize()
    return result


def main() -> None:
    torch.set_grad_enabled(False)
    arrays = Arrays(*json.loads(input()))
    print(torch.get_num_threads(), flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        if isinstance(request, dict):
            call, written = arrays.prepare(request)
            if written is not None:
                written.zero_()
            made = repeat(call, 1)
            print(checksum(made if written is None else written), flush=True)
        else:
            if request > 1:
                repeat(call, request)
            start = time.perf_counter()
            repeat(call, request)
            print((time.perf_counter() - start) / request, flush=True)


main()
