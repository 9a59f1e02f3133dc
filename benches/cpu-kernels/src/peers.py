"""Runs the benchmark's kernels on PoCL, and their equals in PyTorch.

The arguments are PoCL's folder, the number of threads and the OpenCL source. Each line of input is a case, and is
answered with the least seconds and the checksum of each peer, or `null` where it has no such operation.
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import torch
from torch.nn import functional

Operation = Callable[[torch.Tensor, torch.Tensor], object]
OPERATIONS: dict[str, Operation] = {
    "transpose": lambda x, y: y.view(x.shape[::-1]).copy_(x.t()),
    "row_sum": lambda x, y: torch.sum(x, 1, out=y.view(-1)[: len(x)]),
    "softmax": lambda x, y: torch.ops.aten._softmax.out(x, 1, False, out=y),
    "layer_norm": lambda x, y: y.set_(functional.layer_norm(x, x.shape[1:])),
    "scale": lambda x, y: torch.mul(x, 3, out=y),
    "silu": lambda x, y: torch.ops.aten.silu.out(x, out=y),
    "strided_silu": lambda x, y: torch.ops.aten.silu.out(x, out=y),
    "gelu": lambda x, y: torch.ops.aten.gelu.out(x, out=y),
}


class Pocl:
    def __init__(self, folder: str, source: str) -> None:
        os.environ["OCL_ICD_VENDORS"] = f"{folder}/etc/OpenCL/vendors"
        self.library = ctypes.CDLL(f"{folder}/lib/libOpenCL.so.1")
        platform, device = c_void_p(), c_void_p()
        self.call("clGetPlatformIDs", 1, byref(platform), None)
        self.call("clGetDeviceIDs", platform, c_uint64(2), 1, byref(device), None)
        self.context = self.create(
            "clCreateContext", None, 1, byref(device), None, None
        )
        self.queue = self.create(
            "clCreateCommandQueue", self.context, device, c_uint64(0)
        )
        text = c_char_p(source.encode())
        self.program = self.create(
            "clCreateProgramWithSource", self.context, 1, byref(text), None
        )
        self.call("clBuildProgram", self.program, 0, None, b"-cl-std=CL3.0", None, None)

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            raise RuntimeError(f"{name} gave {status}")

    def create(self, name: str, *arguments: object) -> c_void_p:
        function, status = getattr(self.library, name), c_int()
        function.restype = c_void_p
        handle = function(*arguments, byref(status))
        if status.value:
            raise RuntimeError(f"{name} gave {status.value}")
        return c_void_p(handle)

    def time(self, case: dict[str, Any], x: torch.Tensor, y: torch.Tensor) -> float:
        kernel = self.create("clCreateKernel", self.program, case["name"].encode())
        in_place = c_uint64(1 << 3)
        buffers = [
            self.create(
                "clCreateBuffer",
                self.context,
                in_place,
                c_size_t(t.nbytes),
                c_void_p(t.data_ptr()),
            )
            for t in (x, y)
        ]
        arguments: list[c_void_p | c_int] = [
            *buffers,
            c_int(case["rows"]),
            c_int(case["width"]),
        ]
        for index, value in enumerate(arguments):
            self.call(
                "clSetKernelArg",
                kernel,
                c_uint(index),
                c_size_t(ctypes.sizeof(value)),
                byref(value),
            )
        local = (c_size_t * 2)(*case["threads"])
        whole = (c_size_t * 2)(
            *(a * b for a, b in zip(case["blocks"], case["threads"], strict=True))
        )

        def launch() -> None:
            self.call(
                "clEnqueueNDRangeKernel",
                self.queue,
                kernel,
                2,
                None,
                whole,
                local,
                0,
                None,
                None,
            )
            self.call("clFinish", self.queue)

        seconds = least_time(launch, case)
        for buffer in buffers:
            self.call("clReleaseMemObject", buffer)
        return seconds


def cpu_time() -> float:
    # Until another thread sleeps, the system counts its time only at each tick.
    time.sleep(0.002)
    return time.process_time()


def least_time(work: Callable[[], object], case: dict[str, Any]) -> float:
    now = cpu_time if case["cpu_time"] else time.perf_counter
    times = []
    for _ in range(case["rounds"] + 1):
        start = now()
        work()
        times.append(now() - start)
    return min(times[1:])


def checksum(y: torch.Tensor) -> float:
    return float((y.view(-1).double().abs() * (torch.arange(y.numel()) % 7 + 1)).sum())


def measure(
    pocl: Pocl | None, case: dict[str, Any]
) -> list[tuple[float, float] | None]:
    indices = torch.arange(case["rows"] * case["width"])
    x = ((indices * 7919 % 1021).float() / 128 - 3).view(case["rows"], case["width"])
    answers: list[tuple[float, float] | None] = [None, None]
    if pocl:
        y = torch.zeros_like(x)
        answers[0] = pocl.time(case, x, y), checksum(y)
    if operation := OPERATIONS.get(case["name"]):
        y = torch.zeros_like(x)
        answers[1] = least_time(lambda: operation(x, y), case), checksum(y)
    return answers


def main() -> None:
    folder, threads, source = sys.argv[1:]
    os.environ["POCL_CPU_MAX_CU_COUNT"] = threads
    torch.set_num_threads(int(threads))
    pocl = Pocl(folder, source) if folder else None
    for line in sys.stdin:
        print(json.dumps(measure(pocl, json.loads(line))), flush=True)


main()
