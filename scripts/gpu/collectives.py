"""Checks collectives on real NCCL against torch.distributed, with all ranks on the first GPU.

Each rank has its own NCCL_HOSTID, which lets NCCL share a card over loopback sockets. Taking turns
on the GPU then dominates the time, and hides the round trip that confirming a result would cost a
waiting host on NVLink. A timed round is a barrier, a few calls and a device synchronization.
"""

import argparse
import importlib.util
import itertools
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

PEER = [sys.executable, str(Path(__file__).with_name("collectives_peer.py"))]
# NCCL takes ranks with different host ids for different machines, and so lets them share a GPU.
APART = ["sh", "-c", 'NCCL_HOSTID=rank$RANK$OMPI_COMM_WORLD_RANK exec "$@"', "sh"]
ENVIRONMENT = {
    "ANYACCEL_DEVICE": "cuda:0",
    "ANYACCEL_SHARE_DEVICES": "1",
    "ANYACCEL_COLLECTIVE_TIMEOUT": "40s",
    "MASTER_ADDR": "127.0.0.1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}
PORTS = itertools.count(23400)
LIMIT = 55
MOST_RATIO = 1.1
# What confirming may add: to the host time of a call in µs, and to a step of GPT-2.
MOST_HOST_TIME = 5.0
MOST_STEP_RATIO = 1.02


class Failed(Exception):
    """A check that did not hold."""


def require(condition: bool, evidence: object) -> None:
    if not condition:
        raise Failed(str(evidence)[-1500:])


def start(command: list[str], **variables: str) -> subprocess.Popen[str]:
    environment = {**os.environ, **ENVIRONMENT, **variables}
    return subprocess.Popen(
        command,
        env=environment,
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def finish(
    process: subprocess.Popen[str], status: int | None = 0, limit: int = LIMIT
) -> str:
    try:
        output = process.communicate(timeout=limit)[0]
    except subprocess.TimeoutExpired as late:
        os.killpg(process.pid, signal.SIGTERM)
        raise Failed(
            f"still running after {limit} s: {(late.output or b'')[-600:]!r}"
        ) from None
    require(
        status in (None, process.returncode), f"{output}\nstatus {process.returncode}"
    )
    return output


def torchrun(size: int, command: list[str], restarts: int = 0) -> str:
    options = [
        f"--nproc-per-node={size}",
        f"--max-restarts={restarts}",
        "--master-addr=127.0.0.1",
    ]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *options,
        f"--master-port={next(PORTS)}",
    ]
    return finish(start([*launcher, "--no-python", *APART, *command]))


def mpirun(size: int, command: list[str]) -> str:
    options = [
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "-n",
        str(size),
    ]
    return finish(
        start(["mpirun", *options, *APART, *command], MASTER_PORT=str(next(PORTS)))
    )


def directly(
    size: int, ranks: Iterable[int], command: list[str], **variables: str
) -> list[subprocess.Popen[str]]:
    """Starts ranks with no launcher, which would kill the survivors."""
    job = {"WORLD_SIZE": str(size), "MASTER_PORT": str(next(PORTS)), **variables}
    return [start(command, RANK=str(rank), **job) for rank in ranks]


def results(program: str, size: int) -> str:
    def lines(output: str) -> list[str]:
        return sorted(re.findall(r"result \d+ \w+ [\w-]+ \d+\.\d\d", output))

    peer = directly(size, range(size), [*APART, *PEER, "results"])
    ours = [lines(launch(size, [program, "results"])) for launch in (torchrun, mpirun)]
    expected = lines("".join(map(finish, peer)))
    require(len(expected) == size * 8 * 29, f"PyTorch gave {len(expected)} results")
    for found in ours:
        require(found == expected, sorted(set(found) ^ set(expected))[:8])
    return f"{len(expected)} results equal PyTorch's under torchrun and mpirun"


def training(program: str, size: int) -> str:
    def loss(output: str) -> float:
        return float(re.findall(r"final loss (\d+\.\d+)", output)[-1])

    command = [program, "--steps", "200"]
    alone = loss(finish(start(command)))
    together = [loss(launch(size, command)) for launch in (torchrun, mpirun)]
    require(
        all(abs(each - alone) <= 0.01 * alone for each in together), (alone, together)
    )
    return f"loss {alone} alone, {together} under torchrun and mpirun"


def sharded(program: str, width: int, how: str) -> str:
    def losses(output: str) -> list[float]:
        return [float(loss) for loss in re.findall(r"final loss (\d+\.\d{6})", output)]

    alone = start([program, "sharded", "1", "eager"])
    together = losses(torchrun(4, [program, "sharded", str(width), how]))
    [expected] = losses(finish(alone))
    close = [loss for loss in together if abs(loss / expected - 1) < 1e-4]
    require(len(close) == 4, (expected, together))
    return f"loss {expected} alone, {together} under torchrun"


def mesh_loses(program: str, fate: str, victim: int, how: str, text: str) -> str:
    """Requires that every survivor of a 2 by 2 mesh names the victim."""
    command = [*APART, program, "mesh-loses", fate, str(victim), how]
    processes = directly(4, range(4), command, ANYACCEL_COLLECTIVE_TIMEOUT="12s")
    lost = processes.pop(victim)
    try:
        outputs = [finish(process, 1).strip() for process in processes]
    finally:
        lost.kill()
    named = f"the step failed after.*rank {victim} .*{text}"
    require(all(re.search(named, output, re.DOTALL) for output in outputs), outputs)
    return " | ".join(output.replace("\n", ", ") for output in outputs)


def survivors(
    command: list[str],
    ranks: list[int],
    victim: int | None,
    text: str,
    **variables: str,
) -> str:
    """Of three ranks, starts some, and requires that all but the victim fail with the text."""
    processes = directly(3, ranks, command, **variables)
    outputs = [
        finish(process, None if rank == victim else 1)
        for rank, process in zip(ranks, processes, strict=True)
    ]
    outputs = [
        output for rank, output in zip(ranks, outputs, strict=True) if rank != victim
    ]
    require(
        all(re.search(f"error after .*{text}", output) for output in outputs), outputs
    )
    return " | ".join(output.strip().splitlines()[-1] for output in outputs)


def differing(program: str) -> str:
    processes = directly(3, range(3), [*APART, program, "differing"])
    outputs = [finish(process, limit=2 * LIMIT) for process in processes]
    return ", ".join(re.findall(r"refused: (.*)", outputs[0]))


def relay(program: str, how: str) -> str:
    """Requires that rank 1 learns why it gets nothing, although rank 0 has left."""
    with tempfile.TemporaryDirectory() as folder:
        first, second, third = directly(3, range(3), [*APART, program, how, folder])
        outputs = [finish(first), finish(second, 1), finish(third)]
    require("`abort` was called on rank 2" in outputs[1], outputs)
    return outputs[1].strip()


def with_and_without_confirming(command: list[str], runs: int) -> list[str]:
    """What two ranks print by default and when they trust each other, in runs that take turns."""
    outputs = ["", ""]
    for run in range(runs):
        for trust in (0, 1) if run % 2 == 0 else (1, 0):
            processes = directly(
                2, range(2), [*APART, *command], ANYACCEL_COLLECTIVE_TRUST=str(trust)
            )
            outputs[trust] += "".join(map(finish, processes))
    return outputs


def medians(pattern: str, outputs: list[str]) -> list[float]:
    found = [re.findall(pattern, output) for output in outputs]
    require(all(found), outputs)
    return [statistics.median(map(float, numbers)) for numbers in found]


def cost_to_a_call(program: str) -> str:
    outputs = with_and_without_confirming([program, "timing-of-a-call"], 2)
    host = medians(r"call (\S+) ", outputs)
    waited = medians(r"call \S+ (\S+)", outputs)
    text = f"µs with and without: {host} on the host, {waited} until the result"
    require(host[0] - host[1] <= MOST_HOST_TIME, text)
    return text


def cost_to_a_step(gpt: str) -> str:
    command = [gpt, "train", "--preset=gpt2", "--batch=8", "--context=256"]
    outputs = with_and_without_confirming([*command, "--steps=30", "--log-every=1"], 2)
    rates = medians(r"(\d+) tokens/s", outputs)
    confirmed, trusted = (8 * 256 / rate * 1e3 for rate in rates)
    ratio = confirmed / trusted
    text = f"{confirmed:.1f} ms with, {trusted:.1f} ms without: {ratio:.3f}"
    require(ratio <= MOST_STEP_RATIO, text)
    return text


def rebuild(program: str) -> str:
    processes = directly(
        2,
        range(2),
        [*APART, program, "stall-and-rebuild"],
        ANYACCEL_COLLECTIVE_TIMEOUT="10s",
    )
    outputs = [finish(process).strip() for process in processes]
    require(all("did not finish within" in output for output in outputs), outputs)
    return " | ".join(outputs)


def restart(program: str) -> str:
    output = torchrun(2, [program, "restart"], restarts=1)
    require(output.count("summed in attempt 1") == 2, output)
    return "both ranks summed again after the restart"


def in_turn(processes: list[subprocess.Popen[str]]) -> None:
    """Has ranks open the GPU one after another.

    A GPU gives its processes time in the order in which they opened it, and each step
    of NCCL's ring waits for the next rank's turn. So that order alone decides whether a
    small all-reduce of four ranks takes 6, 12 or 18 turns, on either side.
    """
    for process in processes:
        assert process.stdin and process.stdout
        print(file=process.stdin, flush=True)
        output = "".join(itertools.takewhile("open\n".__ne__, process.stdout))
        require(process.poll() is None, output)


def timing(program: str, size: int) -> str:
    """Takes turns with the peer, and gives the medians of each side's runs."""
    runs: list[list[list[float]]] = [[], []]
    for _ in range(2):
        for side, command in zip(runs, ([program], PEER), strict=True):
            processes = directly(size, range(size), [*APART, *command, "timing"])
            in_turn(processes)
            output = "".join(map(finish, processes))
            side += [
                [float(word) for word in row]
                for row in re.findall(r"time (\d+) (\S+) (\S+)", output)
            ]
    table, worst = (
        "\nbytes: µs for each call, ours and PyTorch's, ratio; µs on the host, ours and PyTorch's",
        0.0,
    )
    for length in sorted({row[0] for row in runs[0]}):
        ours, theirs, our_host, their_host = (
            statistics.median(row[column] for row in side if row[0] == length)
            for column in (1, 2)
            for side in runs
        )
        table += f"\n{length:.0f}: {ours:.0f} {theirs:.0f} {ours / theirs:.2f}; {our_host:.1f} {their_host:.1f}"
        worst = max(worst, ours / theirs)
    require(0 < worst <= MOST_RATIO, table)
    return table


def report(name: str, check: Callable[[], str]) -> bool:
    began = time.monotonic()
    try:
        passed, text = True, check()
    except Failed as failure:
        passed, text = False, str(failure)
    print(
        f"{'ok' if passed else 'FAILED'} {name} ({time.monotonic() - began:.0f} s): {text}",
        flush=True,
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "programs", type=Path, help="the folder that holds `ranks`, `train` and `gpt`"
    )
    parser.add_argument(
        "only", nargs="*", help="the starts of the names of the checks to run"
    )
    arguments = parser.parse_args()
    ranks, train, gpt = (
        str(arguments.programs.resolve() / name) for name in ("ranks", "train", "gpt")
    )

    # Both sides use the NCCL that PyTorch came with, even if the system has another.
    package = importlib.util.find_spec("nvidia") and importlib.util.find_spec(
        "nvidia.nccl"
    )
    for folder in (package and package.submodule_search_locations) or []:
        os.environ.setdefault("ANYACCEL_NCCL_LIBRARY", f"{folder}/lib/libnccl.so.2")
    print("NCCL:", os.environ.get("ANYACCEL_NCCL_LIBRARY", "the system's"))

    def trouble(
        check: str, victim: int | None, text: str, **variables: str
    ) -> Callable[[], str]:
        return partial(
            survivors, [*APART, ranks, check], [0, 1, 2], victim, text, **variables
        )

    # The checks of a stage run side by side.
    stages: list[dict[str, Callable[[], str]]] = [
        {
            "trouble: last dies": trouble("last-dies", 2, "rank 2 has died"),
            "trouble: last dies unconnected": trouble(
                "last-dies-unconnected", 2, "rank 2 has died"
            ),
            "trouble: first dies": trouble("first-dies", 0, "rank 0 has died"),
            "trouble: last leaves": trouble("last-leaves", 2, "rank 2 has dropped"),
            "trouble: mismatch": trouble("mismatch", None, "rank 1 called.* 409598"),
            "trouble: never starts": partial(
                survivors,
                [*APART, ranks],
                [0, 2],
                None,
                "rank 1 did not arrive",
                ANYACCEL_COLLECTIVE_TIMEOUT="8s",
            ),
            "trouble: one device": partial(
                survivors, [ranks], [0, 1, 2], None, "ranks 0 and 1 are on the same"
            ),
        },
        {
            "garbage: calls that differ": partial(differing, ranks),
            **{
                f"garbage: {how}": partial(relay, ranks, how)
                for how in ("relay-with-ids", "relay-joined", "relay-split")
            },
        },
        {
            "recovery: rebuild": partial(rebuild, ranks),
            "recovery: passed on": trouble(
                "passed-on", None, "`abort` was called on rank 2"
            ),
            "recovery: restart": partial(restart, ranks),
        },
        {f"results: {size} ranks": partial(results, ranks, size) for size in (2, 4)},
        {f"training: {size} ranks": partial(training, train, size) for size in (2, 4)},
        {
            f"sharded: {4 // width} by {width}, {how}": partial(
                sharded, ranks, width, how
            )
            for width, how in [(1, "eager"), (2, "eager"), (2, "graph")]
        },
        {
            f"mesh: {fate} of rank {victim}, {how}": partial(
                mesh_loses, ranks, fate, victim, how, text
            )
            for fate, text in [("KILL", "has died"), ("STOP", "no sign of life")]
            for victim, how in [(0, "eager"), (3, "graph")]
        },
        {"confirming: a call": partial(cost_to_a_call, ranks)},
        {"confirming: a step of GPT-2": partial(cost_to_a_step, gpt)},
        {"timing: 2 ranks": partial(timing, ranks, 2)},
        {"timing: 4 ranks": partial(timing, ranks, 4)},
    ]
    passed: list[bool] = []
    for stage in stages:
        chosen = {
            name: check
            for name, check in stage.items()
            if name.startswith(tuple(arguments.only or [""]))
        }
        with ThreadPoolExecutor(len(stage)) as pool:
            passed += pool.map(report, chosen, chosen.values())
    sys.exit(0 if passed and all(passed) else 1)


if __name__ == "__main__":
    main()
