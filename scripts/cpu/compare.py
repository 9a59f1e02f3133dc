"""Times an all-reduce between two CPU processes, beside Open MPI and PyTorch's gloo.

Run it on an idle machine, with a Python that has PyTorch. It needs mpicc and mpirun.

Ranks are bound to cores. anyaccel's time is the slower of waiting for each call and waiting
for the last. Open MPI's is its best, in place or not and with or without its single-copy path.
gloo's is its best, bound or not. Each is the median of several runs of seven rounds.
"""

import argparse
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent
MOST_OF_OPEN_MPI = 1.2
MOST_OF_GLOO = 0.5
MPIRUN = ["mpirun", "--allow-run-as-root", "-n", "2", "--mca", "pml", "ob1"]
MPIRUN += ["--mca", "btl", "self,vader"]
AS_TORCHRUN = ["sh", "-c", 'RANK=$OMPI_COMM_WORLD_RANK WORLD_SIZE=2 exec "$@"', "sh"]

# For each size, a run's two times in µs.
Run = dict[int, tuple[float, float]]


def measure(arguments: list[str]) -> Run:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    variables = {
        "ANYACCEL_DEVICE": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "OMP_NUM_THREADS": "1",
    }
    output = subprocess.check_output(
        [*MPIRUN, *arguments], env={**os.environ, **variables}, text=True, timeout=300
    )
    rows = re.findall(r"time (\d+) (\S+) (\S+)", output)
    return {int(size): (float(first), float(second)) for size, first, second in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", help="a release build of the program `ranks`")
    parser.add_argument(
        "--runs", type=int, default=5, help="runs, apart from gloo's one"
    )
    options = parser.parse_args()

    runs: dict[tuple[str, int], list[Run]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        peer = f"{folder}/open_mpi"
        subprocess.check_call(["mpicc", "-O2", "-o", peer, HERE / "open_mpi.c"])
        bound, free = ["--bind-to", "core"], ["--bind-to", "none"]
        copying = ["--mca", "btl_vader_single_copy_mechanism", "none"]
        gloo = [*AS_TORCHRUN, sys.executable, str(HERE / "gloo.py")]
        sides = {
            "ours": [[*bound, options.ranks, "timing-on-the-host"]],
            "mpi": [[*bound, peer], [*bound, *copying, peer]],
            "gloo": [[*bound, *gloo], [*free, *gloo]],
        }
        for turn in range(options.runs):
            for side, settings in sides.items():
                for index, arguments in enumerate(settings):
                    if side != "gloo" or turn == 0:
                        runs[side, index].append(measure(arguments))

    def times(side: str, size: int) -> list[float]:
        """The median of the runs, for each of a side's settings and ways to call it."""
        return [
            statistics.median(run[size][way] for run in runs[side, index])
            for index in range(len(sides[side]))
            for way in (0, 1)
        ]

    print("| Size | anyaccel | Open MPI | Ratio | gloo | Ratio |\n" + "|---" * 6 + "|")
    held = []
    for size in runs["ours", 0][0]:
        ours = max(times("ours", size))
        mpi, torch = min(times("mpi", size)), min(times("gloo", size))
        name = f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"
        peers = " | ".join(
            f"{peer:.1f} µs | {ours / peer:.2f}" for peer in (mpi, torch)
        )
        print(f"| {name} | {ours:.1f} µs | {peers} |")
        held.append(ours <= min(MOST_OF_OPEN_MPI * mpi, MOST_OF_GLOO * torch))
    sys.exit(0 if held and all(held) else 1)


if __name__ == "__main__":
    main()
