"""Compares `anyaccel list --state` with nvidia-smi, while this process holds memory on the GPU and keeps it busy.

Usage: state.py ANYACCEL
"""

import ctypes
import json
import subprocess
import sys
import threading
import time

MIB = 1 << 20
# Our field, nvidia-smi's, our units in one of its, and by how much two readings may differ.
FIELDS = [
    ("memory_used", "memory.used", MIB, 2),
    ("utilization", "utilization.gpu", 1, 10),
    ("temperature", "temperature.gpu", 1, 3),
    ("power", "power.draw", 1, 30),
    ("power_limit", "enforced.power.limit", 1, 0),
    ("corrected_errors", "ecc.errors.corrected.volatile.total", 1, 0),
    ("uncorrected_errors", "ecc.errors.uncorrected.volatile.total", 1, 0),
]
THROTTLES = {
    "power": ["sw_power_cap"],
    "thermal": ["sw_thermal_slowdown", "hw_thermal_slowdown"],
    "hardware": ["hw_slowdown", "hw_power_brake_slowdown"],
}


def keep_busy(started: threading.Event) -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    context, memory, size = (
        ctypes.c_void_p(),
        ctypes.c_void_p(),
        ctypes.c_size_t(1024 * MIB),
    )
    assert cuda.cuInit(0) == 0
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(memory), size) == 0
    while cuda.cuMemsetD8_v2(memory, 1, size) == 0:
        started.set()


def query(uuid: str, kind: str, fields: list[str]) -> list[str]:
    command = [
        "nvidia-smi",
        "-i",
        uuid,
        f"--query-{kind}={','.join(fields)}",
        "--format=csv,noheader,nounits",
    ]
    return subprocess.check_output(command, text=True).replace(",", " ").split()


def main() -> int:
    started = threading.Event()
    threading.Thread(target=keep_busy, args=[started], daemon=True).start()
    assert started.wait(30)
    # The card's averages take this long to settle.
    time.sleep(2)
    listing = json.loads(
        subprocess.check_output([sys.argv[1], "list", "--state", "--json"])
    )
    card = listing["backends"][0]["devices"][0]
    state, uuid = card["state"], card["uuid"]
    rows: list[tuple[str, object, object, bool]] = []
    for (name, _, scale, slack), text in zip(
        FIELDS, query(uuid, "gpu", [field[1] for field in FIELDS]), strict=True
    ):
        ours = state[name] / scale if state[name] is not None else None
        known = not text.startswith("[")
        rows.append(
            (
                name,
                ours,
                text,
                ours is not None and abs(ours - float(text)) <= slack
                if known
                else ours is None,
            )
        )
    active = [
        reason
        for reason, flags in THROTTLES.items()
        if query(uuid, "gpu", [f"clocks_event_reasons.{flag}" for flag in flags]).count(
            "Not"
        )
        < len(flags)
    ]
    rows.append(
        ("throttling", state["throttling"], active, state["throttling"] == active)
    )
    users = [str(process["id"]) for process in state["other_processes"]]
    listed = query(uuid, "compute-apps", ["pid"])
    rows.append(("other_processes", users, listed, users == listed))
    for name, left, right, agrees in rows:
        print(
            f"{name}: {left} here, {right} in nvidia-smi{'' if agrees else ', which DIFFERS'}"
        )
    return int(not all(row[3] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
