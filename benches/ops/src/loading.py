"""Loading a file that the system has cached."""

from collections.abc import Callable

import torch
from safetensors.torch import load_file


def load(device: str, path: str) -> Callable[[], object]:
    # On the CPU, `load_file` only maps the file. The copy reads it.
    return lambda: [
        tensor.to(torch.bfloat16, copy=device == "cpu")
        for tensor in load_file(path, device).values()
    ]
