"""Runs both sides of the rows of docs/porting.md, and requires that they see the same.

Usage: check.py FOLDER cpu|cuda, where the folder has the programs `porting` and `anyaccel`.
With `cpu`, the rows that need a GPU are skipped. With `cuda`, it also needs CuPy, the CUDA toolkit
and a C++ compiler. Ray's rows are in scripts/launchers/ray_jobs.py.
"""

import importlib.util
import json
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
Rows = dict[str, Any]


def table(heading: str) -> list[str]:
    """The first call in each row."""
    page = (HERE.parents[1] / "docs/porting.md").read_text(encoding="utf-8")
    section = page.split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^\| `(.+?)`", section, re.MULTILINE)


def run(*command: str | Path, **variables: str) -> Rows:
    printed = subprocess.check_output(command, env=os.environ | variables, timeout=300)
    return dict(
        json.loads(line) for line in printed.splitlines() if line.startswith(b'["')
    )


def c10(scratch: str) -> Rows:
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    torch, cuda = (
        Path(spec.origin).parent,
        os.environ.get("CUDA_HOME", "/usr/local/cuda"),
    )
    flags = [
        f"-I{torch}/include",
        f"-I{cuda}/include",
        f"-L{torch}/lib",
        f"-L{cuda}/lib64",
    ]
    flags += [
        f"-Wl,-rpath,{torch}/lib,--no-as-needed",
        "-lc10",
        "-lc10_cuda",
        "-ltorch_cuda",
    ]
    program = f"{scratch}/c10"
    run("c++", "-std=c++20", HERE / "c10.cpp", "-o", program, *flags, "-lcudart")
    return run(program)


def distributed() -> Rows:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return run(
        *[sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"],
        *["--master-addr=127.0.0.1", f"--master-port={port}"],
        HERE / "distributed_side.py",
        GLOO_SOCKET_IFNAME="lo",
        TORCH_FR_BUFFER_SIZE="32",
        TORCH_DISTRIBUTED_DEBUG="DETAIL",
    )


def agree(name: str, ours: Any, theirs: Any) -> bool:
    # The sides read the card at different moments, so this only checks the units.
    if name == "temperature()" and isinstance(ours, list) and isinstance(theirs, list):
        return all(
            math.isclose(a, b, rel_tol=0.6) for a, b in zip(ours, theirs, strict=True)
        )
    return bool(ours == theirs)


def main(folder: Path, device: str, scratch: str) -> int:
    os.environ["ANYACCEL_DEVICE"] = device
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    porting = folder / "porting"
    with ThreadPoolExecutor() as pool:
        expandable = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
        peers = [
            pool.submit(run, sys.executable, HERE / "pytorch_side.py", **expandable)
        ]
        if device == "cuda":
            peers.append(pool.submit(run, sys.executable, HERE / "cupy_side.py"))
            peers.append(pool.submit(c10, scratch))
        else:
            peers.append(pool.submit(distributed))
        ours = run(porting, "cupy") | run(
            porting,
            "pytorch",
            ANYACCEL_MEMORY_LIMIT="1GiB",
            ANYACCEL_MEMORY_HOLDERS="1",
            ANYACCEL_TRACE=f"{scratch}/trace.json",
        )
        names = table("PyTorch") + table("CuPy")
        if device == "cpu":
            launcher = [str(folder / "anyaccel"), "run", "--no-labels", "-n", "2"]
            ours |= run(*launcher, porting, "distributed")
            names += table("torch.distributed")

    failures = [repr(peer.exception()) for peer in peers if peer.exception()]
    theirs = {
        name: seen
        for peer in peers
        if not peer.exception()
        for name, seen in peer.result().items()
    }
    failures += [
        f"{name}: is in no table" for name in ours | theirs if name not in names
    ]
    for name in names:
        if name in ours and name not in theirs and device == "cpu":
            continue
        if (
            name not in ours
            or name not in theirs
            or not agree(name, ours[name], theirs[name])
        ):
            failures.append(
                f"{name}: anyaccel saw {ours.get(name)}, the peer {theirs.get(name)}"
            )
    print(
        *failures,
        f"compared {len(theirs)} rows, skipped {len(names) - len(theirs)}",
        sep="\n",
    )
    return 1 if failures else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2], temporary))
