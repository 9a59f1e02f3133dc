"""CuPy's side of its table."""

from pathlib import Path

import cupy
import numpy as np
from rows import row

SOURCE = (
    Path(__file__).parents[2] / "tests/support/porting/src/kernels.cu"
).read_text()
SIDE = cupy.cuda.Stream(non_blocking=True)


def run(kernel: cupy.RawKernel) -> object:
    data = cupy.asarray(np.zeros(2, np.int32))
    kernel((1,), (2,), (data,))
    return data.tolist()


row("Stream(non_blocking=True)")(
    lambda: [SIDE.ptr == 0, cupy.cuda.Stream.null.ptr == 0]
)
row("a.view(dtype)")(
    lambda: cupy.asarray(np.ones(1, np.float32)).view(np.uint16).tolist()
)
row("RawKernel(code, name)")(lambda: run(cupy.RawKernel(SOURCE, "count")))


@row("with cupy.cuda.Device(0)")
def scopes() -> object:
    with cupy.cuda.Device(0), SIDE:
        return [cupy.cuda.Device().id, cupy.cuda.get_current_stream() == SIDE]


@row("stream.launch_host_func")
def callback() -> object:
    calls: list[bool] = []
    SIDE.launch_host_func(calls.append, True)
    SIDE.synchronize()
    return calls[0]


@row("cupy.asarray(x)")
def copies() -> object:
    data, host = cupy.asarray(np.array([1, 2])), np.zeros(2, int)
    copy = data.copy()
    data.set(np.array([3, 4]))
    data.get(out=host)
    return [host.tolist(), copy.tolist()]


@row("a[1:3, ::2] = b")
def strided() -> object:
    a = cupy.zeros((3, 4), int)
    a[1:3, ::2] = cupy.asarray(np.array([[1, 2], [3, 4]]))
    return a.ravel().tolist()


@row("RawModule(options=…, name_expressions=…)")
def module() -> object:
    module = cupy.RawModule(
        code=SOURCE, options=("-DSTEP=3",), name_expressions=["step<int>"]
    )
    return run(module.get_function("step<int>"))


@row("Device().attributes")
def attributes() -> object:
    card, kernel = cupy.cuda.Device().attributes, cupy.RawKernel(SOURCE, "count")
    return [card["MultiProcessorCount"], card["WarpSize"], kernel.max_threads_per_block]
