"""The extension against real PyTorch and NumPy, on the CPU."""

import ctypes
import subprocess
import sys
import tempfile
import threading
import unittest
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from anyaccel_loader import Array, Dataset, from_dlpack

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [*INTEGERS, "float16", "bfloat16", "float32", "float64"]


class Legacy:
    """A producer from before DLPack 1."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None) -> Any:
        return self.array.__dlpack__(stream=stream)


class Holder:
    """A producer that gives one capsule, whatever it is asked."""

    def __init__(self, capsule: object) -> None:
        self.capsule = capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0)

    def __dlpack__(self, **_: object) -> object:
        return self.capsule


def watched() -> tuple[Array, threading.Event]:
    """An array in NumPy's memory, and an event that is set when that is freed."""
    source, freed = np.arange(6.0), threading.Event()
    weakref.finalize(source, freed.set)
    return from_dlpack(source), freed


class Exchange(unittest.TestCase):
    def test_every_type_and_shape_goes_both_ways_with_no_copy(self) -> None:
        for dtype in DTYPES:
            for shape in [(2, 3, 4), (1, 5, 1), (), (3, 0)]:
                count = torch.Size(shape).numel()
                sent = torch.arange(count).reshape(shape).to(getattr(torch, dtype))
                for wrap in (lambda array: array, Legacy):
                    with self.subTest(dtype=dtype, shape=shape, wrap=wrap):
                        array = from_dlpack(wrap(sent))
                        self.assertEqual((array.dtype, array.shape), (dtype, shape))
                        copy = torch.from_dlpack(wrap(array.copy()))
                        same = torch.from_dlpack(wrap(array))
                        self.assertEqual(same.data_ptr(), sent.data_ptr())
                        torch.testing.assert_close(copy, sent, rtol=0, atol=0)

    def test_a_view_at_an_offset_is_shared_with_numpy(self) -> None:
        whole = torch.zeros(4, 3)
        np.from_dlpack(from_dlpack(whole[1:3]))[:] = 7
        self.assertEqual(whole[:, 0].tolist(), [0, 7, 7, 0])

    def test_what_no_buffer_can_hold_is_refused(self) -> None:
        frozen = np.zeros(3)
        frozen.flags.writeable = False
        refusals = [
            (torch.zeros(2, 3).T, "not contiguous"),
            (torch.zeros(6)[::2], "not contiguous"),
            (torch.zeros(1).expand(3), "not contiguous"),
            (np.zeros(3)[::-1], "not contiguous"),
            (torch.zeros(3, dtype=torch.bool), "bool"),
            (torch.zeros(3, dtype=torch.complex64), "complex64"),
            (frozen, "read-only"),
            (np.zeros(9, np.uint8)[1:].view(np.float32), "aligned"),
            (Holder("text"), "no DLPack capsule"),
        ]
        for producer, cause in refusals:
            with self.subTest(cause), self.assertRaisesRegex(BufferError, cause):
                from_dlpack(producer)
        self.assertRaisesRegex(TypeError, "list has no", from_dlpack, [1])

    def test_a_capsule_of_another_device_is_refused(self) -> None:
        capsule = torch.zeros(3).__dlpack__()
        signature = ctypes.PYFUNCTYPE(
            ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
        )
        struct = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(
            capsule, b"dltensor"
        )
        # The device's type follows the pointer to the data.
        ctypes.c_int32.from_address(struct + ctypes.sizeof(ctypes.c_void_p)).value = 2
        with self.assertRaisesRegex(BufferError, "belongs to cuda:0, but cpu:0"):
            from_dlpack(Holder(capsule))

    def test_a_refused_capsule_stays_usable_and_a_taken_one_does_not(self) -> None:
        refused = Holder(torch.arange(6)[::2].__dlpack__())
        self.assertRaises(BufferError, from_dlpack, refused)
        self.assertEqual(torch.from_dlpack(refused).tolist(), [0, 2, 4])
        taken = Holder(torch.arange(6).__dlpack__())
        from_dlpack(taken)
        self.assertRaisesRegex(BufferError, "was used", from_dlpack, taken)

    def test_an_array_is_exported_once_and_a_refusal_does_not_count(self) -> None:
        array = from_dlpack(torch.arange(3))
        refused: list[Any] = [{"stream": 5}, {"copy": True}, {"dl_device": (2, 0)}]
        for options in refused:
            self.assertRaises(BufferError, array.__dlpack__, **options)
        tensor = torch.from_dlpack(array, device="cpu", copy=False)
        self.assertEqual(tensor.tolist(), [0, 1, 2])
        self.assertRaisesRegex(BufferError, "been exported", torch.from_dlpack, array)
        self.assertRaisesRegex(BufferError, "been exported", array.copy)

    def test_memory_lives_as_long_as_its_last_user(self) -> None:
        users: list[Any] = [lambda array: array, torch.from_dlpack, Array.__dlpack__]
        for use in users:
            array, freed = watched()
            user = use(array)
            del array
            self.assertFalse(freed.wait(0.05))
            del user
            self.assertTrue(freed.wait(20))

    def test_python_lets_a_running_deleter_finish_before_it_exits(self) -> None:
        program = """
import os, threading, time, numpy, anyaccel_loader
started = threading.Event()
class Slow(numpy.ndarray):
    def __del__(self):
        os.write(1, b"(")
        started.set()
        time.sleep(0.3)
        os.write(1, b")")
for _ in range(100):
    anyaccel_loader.from_dlpack(numpy.ones(9).view(Slow))
started.wait()
"""
        said = subprocess.check_output([sys.executable, "-c", program], timeout=60)
        self.assertRegex(said, rb"^(\(\)){1,50}$")


class Loading(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name, "data")
        np.arange(64, dtype=np.int32).tofile(self.path)
        self.dataset = Dataset(self.path, "int32", (2, 3))

    def test_batches_arrive_in_order_with_no_copy_and_outlive_the_loader(self) -> None:
        order = [9, 0, 3, 3] * 8
        arrays = list(self.dataset.load(order, device="cpu"))
        tensors = [torch.from_dlpack(array) for array in arrays]
        self.assertEqual([t.data_ptr() for t in tensors], [a.address for a in arrays])
        del arrays
        self.assertEqual(len(list(self.dataset.load(device="cpu"))), 10)
        del self.dataset
        expected = torch.arange(60).reshape(10, 2, 3)[order]
        self.assertEqual(torch.stack(tensors).tolist(), expected.tolist())

    def test_workers_keep_the_order_of_large_batches(self) -> None:
        data = np.arange(15_000_000, dtype=np.int32).reshape(3, -1)
        path, order = self.path.with_name("large"), [2, 0, 1, 1, 0]
        data.tofile(path)
        dataset = Dataset(path, "int32", data.shape[1:])
        for workers in (1, 2, 7):
            batches = dataset.load(order, device="cpu", workers=workers)
            for batch, index in zip(batches, order, strict=True):
                self.assertTrue(np.array_equal(np.from_dlpack(batch), data[index]))
            self.assertEqual(list(batches), [])

    def test_a_deleted_tensors_memory_serves_later_batches(self) -> None:
        batches = self.dataset.load([0] * 500, device="cpu")
        addresses = {torch.from_dlpack(batch).data_ptr() for batch in batches}
        self.assertLess(len(addresses), 20)

    def test_bad_arguments_name_their_cause(self) -> None:
        path, load = self.path, self.dataset.load
        refused = self.assertRaisesRegex
        refused(
            FileNotFoundError, "absent", Dataset, path.parent / "absent", "int8", [1]
        )
        refused(IsADirectoryError, "directory", Dataset, path.parent, "int8", [1])
        refused(ValueError, "unknown dtype", Dataset, path, "float", [1])
        for shape in [(65,), (0,), (1 << 62, 1 << 62)]:
            refused(ValueError, "no batch of", Dataset, path, "int32", shape)
        refused(IndexError, "no batch 10 among 10", load, [10])
        refused(ValueError, "workers", load, device="cpu", workers=0)
        refused(ValueError, "depth", load, device="cpu", depth=0)
        refused(ValueError, "unknown backend", load, device="tpu")
