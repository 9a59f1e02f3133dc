"""Passes tensors of every type from Python's safetensors through ours, and back."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

INDEX, NOTE = "model.safetensors.index.json", 'Zoë says "\n\\"'
TYPES = (
    "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
)
# These come back as their bytes.
OTHERS = {"mask": torch.eye(3).bool(), "fp8": torch.ones(5).to(torch.float8_e4m3fn)}


def bytes_of(tensor: torch.Tensor) -> list[int]:
    return list(tensor.flatten().view(torch.uint8).tolist())


def main(folder: Path) -> None:
    torch.manual_seed(0)
    noise = torch.randint(256, (3, 5, 8), dtype=torch.uint8)
    typed = {name: noise.clone().view(getattr(torch, name)) for name in TYPES.split()}
    odd = OTHERS | {"a scalar": torch.tensor(1.5), 'no "él"': torch.zeros(0, 4)}
    shards = {"1.safetensors": typed, "2.safetensors": odd}
    for name in ["theirs", "ours"]:
        (folder / name).mkdir()
    for file, tensors in shards.items():
        save_file(tensors, folder / "theirs" / file, {"note": NOTE})
    places = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "theirs" / INDEX).write_text(json.dumps({"weight_map": places}))

    subprocess.check_call(sys.argv[1:], env=os.environ | {"FOLDER": str(folder)})

    places = json.loads((folder / "ours" / INDEX).read_text())["weight_map"]
    for name, expected in (typed | odd).items():
        with safe_open(folder / "ours" / places[name], "pt") as ours:
            found = ours.get_tensor(name)
            assert ours.metadata() == {"format": "pt", "note": NOTE}
        assert found.dtype == (torch.uint8 if name in OTHERS else expected.dtype), name
        assert (found.shape, bytes_of(found)) == (expected.shape, bytes_of(expected))
    print("Python's safetensors and ours read each other's files")


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch))
