"""The loader's way through pinned memory, on the simulated CUDA library."""

import ctypes
import os
import tempfile
import unittest
from ctypes import c_size_t, c_void_p

import numpy as np
from anyaccel_loader import Array, Dataset

CUDA = ctypes.CDLL(os.environ["ANYACCEL_CUDA_LIBRARY"])
DEFAULT_STREAM = 1


def download(batch: Array) -> bytes:
    """Reads it as a consumer on the default stream would."""
    _capsule = batch.__dlpack__(stream=DEFAULT_STREAM)
    host = np.empty(batch.shape, batch.dtype)
    context, stream = c_void_p(), c_void_p(DEFAULT_STREAM)
    to, source = c_void_p(host.ctypes.data), c_void_p(batch.address)
    statuses = [
        CUDA.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0),
        CUDA.cuCtxSetCurrent(context),
        CUDA.cuMemcpyDtoHAsync_v2(to, source, c_size_t(host.nbytes), stream),
        CUDA.cuStreamSynchronize(stream),
    ]
    assert not any(statuses), statuses
    return bytes(host.data)


class Loading(unittest.TestCase):
    def test_batches_arrive_whole_and_in_order(self) -> None:
        order = [2, 0, 1, 1, 0]
        # Less than a pinned slot, exactly one, and several with a rest.
        for length in (5, 1 << 19, 1_700_000):
            data = np.arange(3 * length, dtype=np.int32).reshape(3, length)
            with tempfile.NamedTemporaryFile() as file:
                data.tofile(file.name)
                dataset = Dataset(file.name, "int32", (length,))
                for workers in (1, 2):
                    with self.subTest(length=length, workers=workers):
                        batches = dataset.load(order, device="cuda", workers=workers)
                        for batch, index in zip(batches, order, strict=True):
                            self.assertTrue(download(batch) == data[index].tobytes())
