"""Conversions and random fills, into tensors that exist."""

from collections.abc import Callable

import torch

TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def convert(
    device: str, size: int, source: str, target: str, offset: int
) -> Callable[[], object]:
    wide = torch.empty(size + offset, dtype=TYPES[source], device=device)
    values = wide.uniform_(-1, 1)[offset:]
    out = torch.empty(size, dtype=TYPES[target], device=device)
    return lambda: out.copy_(values)


def fill(device: str, size: int, element: str, normal: bool) -> Callable[[], object]:
    out = torch.empty(size, dtype=TYPES[element], device=device)
    call: Callable[[], object] = out.normal_ if normal else out.uniform_
    return call
