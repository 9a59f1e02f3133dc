"""The extension against PyTorch and CuPy on an NVIDIA GPU, behind streams that are kept busy."""

import gc
import itertools
import subprocess
import sys
import tempfile
import time
import unittest
import weakref
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
import torch
from anyaccel_loader import Dataset, from_dlpack

LEN = 1 << 22
SPIN = cupy.RawKernel(
    """extern "C" __global__ void spin(long long cycles) {
        for (long long start = clock64(); clock64() - start < cycles;) {}
    }""",
    "spin",
)
# No two checks use one value, so none can pass on what an earlier one left in memory.
VALUES = itertools.count(1)


def keep_busy(handle: int, milliseconds: int = 50) -> None:
    with cupy.cuda.ExternalStream(handle):
        SPIN((1,), (1,), (np.int64(milliseconds * 2_000_000),))


class Peer:
    """A library, on a stream of its own or on one of CUDA's default streams."""

    def __init__(self, library: Any, stream: Any = None) -> None:
        self.library = library
        if library is torch:
            self.stream = stream or torch.cuda.Stream()
            self.handle, self.options = self.stream.cuda_stream, {"device": "cuda"}
        else:
            self.stream = stream or cupy.cuda.Stream(non_blocking=True)
            self.handle, self.options = self.stream.ptr, {}

    def current(self) -> Any:
        return torch.cuda.stream(self.stream) if self.library is torch else self.stream

    def full(self, value: int, length: int = LEN) -> Any:
        with self.current():
            int32 = self.library.int32
            return self.library.full((length,), value, dtype=int32, **self.options)


class Unordered:
    """Leaves the handshake out."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __dlpack__(self, **_: object) -> Any:
        return self.array.__dlpack__(stream=-1)


def ordered(array: Any) -> Any:
    return array


def holds(array: Any, value: int) -> bool:
    torch.cuda.synchronize()
    return bool((array == value).all())


def passes_through(
    producer: Peer, consumer: Peer, inward: Any = ordered, outward: Any = ordered
) -> bool:
    """Whether a late write arrives by way of a copy of ours, with the host never waiting."""
    value, sent = next(VALUES), producer.full(0)
    torch.cuda.synchronize()
    keep_busy(producer.handle)
    with producer.current():
        sent += value
        copy = from_dlpack(inward(sent)).copy()
    with consumer.current():
        received = consumer.library.from_dlpack(outward(copy)) + 0
    never_waited = not cupy.cuda.ExternalStream(producer.handle).done
    return holds(received, value) and (never_waited or inward is not outward)


def survives_the_consumers_drop(consumer: Peer, outward: Any = ordered) -> bool:
    """Whether a late read is right, when its tensor is gone and we allocate again."""
    value = next(VALUES)
    length = LEN + 1024 * value  # Our cache has no other block of this size.
    with consumer.current():
        copy = from_dlpack(consumer.full(value, length)).copy()
        other, received = (
            from_dlpack(consumer.full(-1, length)),
            consumer.full(0, length),
        )
        torch.cuda.synchronize()
        tensor = consumer.library.from_dlpack(outward(copy))
        keep_busy(consumer.handle)
        received += tensor
    del tensor
    time.sleep(0.002)
    other.copy()
    return holds(received, value)


def survives_the_producers_drop(producer: Peer, blocker: Peer) -> bool:
    """Whether our late read is right, when its array is gone and the producer allocates again."""
    value = next(VALUES)
    sent, unrelated = producer.full(value), blocker.full(0)
    keep_busy(blocker.handle)
    with blocker.current():
        from_dlpack(unrelated)  # Our stream now waits too.
    with producer.current():
        copy = from_dlpack(sent).copy()
    del sent
    time.sleep(0.01)
    _later = [producer.full(-1) for _ in range(8)]
    return holds(torch.from_dlpack(copy), value)


class Exchange(unittest.TestCase):
    def setUp(self) -> None:
        self.peers = {
            "PyTorch": Peer(torch),
            "CuPy": Peer(cupy),
            "PyTorch, default": Peer(torch, torch.cuda.default_stream()),
            "CuPy, default": Peer(cupy, cupy.cuda.Stream.null),
        }

    def expect(self, check: Callable[..., bool], *arguments: Any) -> None:
        # Loading a kernel or growing a pool may wait for the device, which would hide a race.
        check(*arguments)
        self.assertTrue(check(*arguments))

    def test_arrays_pass_between_busy_streams(self) -> None:
        per_thread = {"CuPy, per thread": Peer(cupy, cupy.cuda.Stream.ptds)}
        for source, producer in self.peers.items():
            for target, consumer in (self.peers | per_thread).items():
                with self.subTest(source=source, target=target):
                    self.expect(passes_through, producer, consumer)

    def test_either_side_may_drop_first(self) -> None:
        for name, peer in self.peers.items():
            with self.subTest(name):
                self.expect(survives_the_consumers_drop, peer)
                self.expect(survives_the_producers_drop, peer, Peer(cupy))

    def test_without_the_handshake_those_checks_see_wrong_values(self) -> None:
        checks: dict[str, Callable[[Peer, Peer], bool]] = {
            "import": lambda one, other: passes_through(one, other, inward=Unordered),
            "export": lambda one, other: passes_through(one, other, outward=Unordered),
            "drop": lambda one, _: survives_the_consumers_drop(one, outward=Unordered),
        }
        for library, (name, check) in itertools.product((torch, cupy), checks.items()):
            with self.subTest(name, library=library.__name__):
                # Two streams may share a hardware queue, and so run in order by luck.
                pairs = [(Peer(library), Peer(library)) for _ in range(3)]
                self.assertFalse(all(check(*pair) for pair in pairs * 2))

    def test_the_producer_gets_its_memory_back(self) -> None:
        before = torch.cuda.memory_allocated()
        from_dlpack(torch.ones(LEN, device="cuda")).copy()
        deadline = time.monotonic() + 10
        while torch.cuda.memory_allocated() > before:
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.001)

    def test_cupys_stream_lives_as_long_as_an_array_that_was_taken_on_it(self) -> None:
        peer = Peer(cupy)
        with peer.current():
            array = cupy.from_dlpack(from_dlpack(peer.full(5)).copy())
        stream = weakref.ref(peer.stream)
        del peer
        gc.collect()
        self.assertIsNotNone(stream())
        self.assertTrue(holds(array, 5))
        del array
        from_dlpack(np.ones(1))  # PyO3 releases objects at its next call.
        self.assertIsNone(stream())

    def test_an_unknown_stream_waits_and_may_then_be_destroyed(self) -> None:
        runtime, producer = cupy.cuda.runtime, self.peers["PyTorch"]
        handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
        sent = producer.full(5)
        keep_busy(producer.handle, 200)
        with producer.current():
            capsule = from_dlpack(sent).copy().__dlpack__(stream=handle)
        self.assertFalse(cupy.cuda.ExternalStream(handle).done)
        runtime.streamDestroy(handle)
        self.assertTrue(holds(torch.from_dlpack(capsule), 5))

    def test_types_and_shapes_go_both_ways_with_no_copy(self) -> None:
        for dtype in (torch.uint8, torch.int64, torch.float16, torch.float32):
            for shape in [(2, 3, 4), (), (3, 0)]:
                sent = torch.ones(shape, dtype=dtype, device="cuda")
                between = cupy.from_dlpack(from_dlpack(sent))
                back = torch.from_dlpack(from_dlpack(between))
                self.assertEqual(back.data_ptr(), sent.data_ptr())
                torch.testing.assert_close(back, sent)

    def test_wrong_layouts_and_streams_are_refused(self) -> None:
        for strided in (torch.zeros(2, 3, device="cuda").T, cupy.zeros((2, 3)).T):
            self.assertRaisesRegex(BufferError, "not contiguous", from_dlpack, strided)
        array = from_dlpack(cupy.zeros(1))
        self.assertRaisesRegex(BufferError, "not 0", array.__dlpack__, stream=0)
        self.assertEqual(from_dlpack(torch.zeros(1).pin_memory()).device, "cpu:0")

    def test_a_slow_consumer_reads_the_batches_that_it_has_dropped(self) -> None:
        order = list(range(8)) * 5
        with tempfile.NamedTemporaryFile() as file:
            np.arange(8, dtype=np.int32).repeat(LEN).tofile(file.name)
            dataset = Dataset(file.name, "int32", (LEN,))
            for name, peer in self.peers.items():
                copies = []
                with self.subTest(name), peer.current():
                    for batch in dataset.load(order, device="cuda"):
                        keep_busy(peer.handle, 3)
                        copies.append(peer.library.from_dlpack(batch) + 0)
                    self.assertEqual(len(copies), len(order))
                    self.assertTrue(all(map(holds, copies, order)))

    def test_python_exits_cleanly_with_work_in_flight(self) -> None:
        program = """
import sys, cupy, anyaccel_loader as ours
batches = ours.Dataset(sys.executable, "uint8", (4096,)).load([0] * 9999, device="cuda")
with cupy.cuda.Stream(non_blocking=True):
    kept = cupy.from_dlpack(next(batches))
    copies = [ours.from_dlpack(cupy.empty(1 << 20)).copy() for _ in range(200)]
"""
        ended = subprocess.run(
            [sys.executable, "-c", program],
            capture_output=True,
            timeout=60,
            check=False,
        )
        self.assertEqual((ended.returncode, ended.stderr), (0, b""))
