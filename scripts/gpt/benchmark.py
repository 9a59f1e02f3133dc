"""Times the 124M model beside PyTorch: training steps, and sampling.

Usage: benchmark.py [--wait] [TOPIC]...

The topics are gpu-steps, gpu-sampling, cpu-steps and cpu-sampling; by default, all.
With --wait, it warms up and then waits for the end of its input, so that other
checks can use the GPU while torch.compile works.
"""

import re
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import sampling
import torch
from program import run
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

WIDTH, HEADS, LAYERS, POSITIONS, VOCABULARY = 768, 12, 12, 1024, 50304
ROUNDS, STEPS = 5, {"cuda": 10, "cpu": 1}


class Row(NamedTuple):
    device: str
    batch: int
    context: int
    # "eager", or a mode of torch.compile.
    peer: str
    # The most that our time, and our memory, may be of the peer's.
    target: float
    memory_target: float | None = None


ROWS = [
    Row("cuda", 16, 1024, "default", 0.88, 1.0),
    Row("cuda", 16, 1024, "eager", 1.1),
    Row("cuda", 4, 256, "reduce-overhead", 0.5),
    Row("cpu", 4, 256, "eager", 1.0),
]
# The most that our time for a token may be of transformers'.
SAMPLING_TARGETS = {"cuda": 0.1, "cpu": 1.0}


def block(layers: Any, x: Any) -> Any:
    first_norm, qkv, merge, second_norm, up, down = layers
    parts = qkv(first_norm(x)).split(WIDTH, 2)
    heads = [part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts]
    attended = functional.scaled_dot_product_attention(
        heads[0], heads[1], heads[2], is_causal=True
    )
    x = x + merge(attended.transpose(1, 2).flatten(2))
    return x + down(functional.gelu(up(second_norm(x)), approximate="tanh"))


def make_step(row: Row) -> Callable[[], None]:
    """A lean GPT-2, with a padded vocabulary and PyTorch's fused operations."""
    with torch.device(row.device):
        tables = [nn.Embedding(rows, WIDTH) for rows in (VOCABULARY, POSITIONS)]
        blocks = [
            nn.ModuleList(
                [nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)]
                + [nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)]
                + [nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)]
            )
            for _ in range(LAYERS)
        ]
        last_norm = nn.LayerNorm(WIDTH)
        inputs, targets = torch.randint(256, (2, row.batch, row.context))
    parameters = list(nn.ModuleList([*tables, *blocks, last_norm]).parameters())
    for table in tables:
        nn.init.normal_(table.weight, std=0.02)
    optimizer = torch.optim.AdamW(parameters, 2e-4, (0.9, 0.95), fused=True)

    def loss_of(inputs: Any, targets: Any) -> Any:
        x = tables[0](inputs) + tables[1].weight[: row.context]
        for layers in blocks:
            x = block(layers, x)
        logits = functional.linear(last_norm(x), tables[0].weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    forward: Any = loss_of
    if row.peer != "eager":
        forward = torch.compile(loss_of, dynamic=False, mode=row.peer)
    on_gpu = row.device == "cuda"
    attention = SDPBackend.CUDNN_ATTENTION if on_gpu else SDPBackend.FLASH_ATTENTION

    def step() -> None:
        with torch.autocast(row.device, torch.bfloat16, on_gpu), sdpa_kernel(attention):
            loss = forward(inputs, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def warmed_up(row: Row) -> tuple[Callable[[], None], float]:
    """Its step, and on a GPU the most GiB that its tensors take."""
    if row.device == "cpu":
        return make_step(row), 0
    before = torch.cuda.memory_allocated()
    step = make_step(row)
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    peak = torch.cuda.max_memory_allocated() - before
    torch.cuda.empty_cache()
    return step, peak / 2**30


def time_theirs(step: Callable[[], None], device: str) -> float:
    rounds = []
    for _ in range(1 + ROUNDS):
        began = time.perf_counter()
        for _ in range(STEPS[device]):
            step()
        torch.get_device_module(device).synchronize()
        rounds.append((time.perf_counter() - began) / STEPS[device])
    return statistics.median(rounds[1:])


def time_ours(row: Row) -> tuple[float, float]:
    """The seconds of a step, and the most GiB that it holds."""
    steps = STEPS[row.device]
    output = run(
        *["train", "--preset", "gpt2", "--device", row.device, "--log-every", steps],
        *["--batch", row.batch, "--context", row.context],
        *["--steps", (1 + ROUNDS) * steps],
    )
    speeds = [float(speed) for speed in re.findall(r"(\d+) tokens/s", output)]
    peak = int(re.findall(r"peak memory (\d+) MiB", output)[0])
    return row.batch * row.context / statistics.median(speeds[-ROUNDS:]), peak / 1024


def holds(what: str, ours: float, theirs: float, unit: str, target: float) -> bool:
    verdict = "met" if ours / theirs <= target else "MISSED"
    print(f"{what}: {ours:.3f} and {theirs:.3f} {unit},", end=" ")
    print(f"ratio {ours / theirs:.3f} (at most {target}: {verdict})", flush=True)
    return ours / theirs <= target


def main(arguments: list[str]) -> bool:
    def is_wanted(device: str, work: str) -> bool:
        topics = set(arguments) - {"--wait"}
        return not topics or f"{device.replace('cuda', 'gpu')}-{work}" in topics

    peers = {row: warmed_up(row) for row in ROWS if is_wanted(row.device, "steps")}
    if "--wait" in arguments:
        print(sys.stdin.read(), end="")
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    print(f"{card}, {torch.get_num_threads()} cores, PyTorch {torch.__version__}")
    met = []
    for row, (step, their_peak) in peers.items():
        (ours, peak), theirs = time_ours(row), time_theirs(step, row.device)
        what = f"{row.device}, {row.batch} x {row.context}, {row.peer}"
        met.append(holds(what, ours * 1e3, theirs * 1e3, "ms", row.target))
        if row.memory_target:
            met.append(holds(what, peak, their_peak, "GiB", row.memory_target))
    devices = [device for device in SAMPLING_TARGETS if is_wanted(device, "sampling")]
    for device, ours, theirs in sampling.seconds_for_a_token(devices):
        target = SAMPLING_TARGETS[device]
        met.append(holds(f"{device}, sampling", ours * 1e3, theirs * 1e3, "ms", target))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
