"""Times a training step of the 124M model beside PyTorch, on one NVIDIA GPU.

Usage: benchmark.py [--wait]

With --wait, it warms up and then waits for the end of its input, so that other
checks can use the GPU while torch.compile works.
"""

import re
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from program import run
from torch import nn
from torch.nn import functional

WIDTH, HEADS, LAYERS, POSITIONS, VOCABULARY = 768, 12, 12, 1024, 50304
ROUNDS, STEPS = 5, 10
PLAIN, FLASH, COMPILED = "eager, plain attention", "eager, flash", "torch.compile"
# For each batch and context: the peers, each with the most that our time may be of its.
TARGETS: dict[tuple[int, int], dict[str, float | None]] = {
    (16, 1024): {PLAIN: 0.5, FLASH: 1.1, COMPILED: None},
    (4, 256): {PLAIN: 0.25, FLASH: 0.25},
}


def plain_attention(query: Any, key: Any, value: Any, is_causal: bool) -> Any:
    scores = (query * query.shape[-1] ** -0.5) @ key.transpose(2, 3)
    later = torch.ones(scores.shape[2:], dtype=torch.bool, device="cuda").triu(1)
    return scores.masked_fill_(later, -torch.inf).softmax(-1) @ value


def block(layers: Any, x: Any, attention: Callable[..., Any]) -> Any:
    first_norm, qkv, merge, second_norm, up, down = layers
    parts = qkv(first_norm(x)).split(WIDTH, 2)
    heads = [part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts]
    x = x + merge(attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
    return x + down(functional.gelu(up(second_norm(x)), approximate="tanh"))


def make_step(peer: str, batch: int, context: int) -> Callable[[], None]:
    """A lean GPT-2, with a padded vocabulary and PyTorch's fused operations."""
    with torch.device("cuda"):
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
        inputs, targets = torch.randint(256, (2, batch, context))
    parameters = list(nn.ModuleList([*tables, *blocks, last_norm]).parameters())
    for table in tables:
        nn.init.normal_(table.weight, std=0.02)
    optimizer = torch.optim.AdamW(parameters, 2e-4, (0.9, 0.95), fused=True)
    flash = functional.scaled_dot_product_attention

    def loss_of(inputs: Any, targets: Any) -> Any:
        x = tables[0](inputs) + tables[1].weight[:context]
        for layers in blocks:
            x = block(layers, x, plain_attention if peer == PLAIN else flash)
        logits = functional.linear(last_norm(x), tables[0].weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    forward = torch.compile(loss_of, dynamic=False) if peer == COMPILED else loss_of

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = forward(inputs, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def warmed_up(peer: str, batch: int, context: int) -> tuple[Callable[[], None], float]:
    """Its step, and the most GiB that its tensors take."""
    before = torch.cuda.memory_allocated()
    step = make_step(peer, batch, context)
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    peak = torch.cuda.max_memory_allocated() - before
    torch.cuda.empty_cache()
    return step, peak / 2**30


def time_theirs(step: Callable[[], None]) -> float:
    rounds = []
    for _ in range(1 + ROUNDS):
        began = time.perf_counter()
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - began) / STEPS)
    torch.cuda.empty_cache()
    return statistics.median(rounds[1:])


def time_ours(batch: int, context: int) -> tuple[float, float]:
    """The seconds of a step, and the most GiB that it holds."""
    output = run(
        *["train", "--preset", "gpt2", "--device", "cuda", "--log-every", STEPS],
        *["--batch", batch, "--context", context, "--steps", (1 + ROUNDS) * STEPS],
    )
    speeds = [float(speed) for speed in re.findall(r"(\d+) tokens/s", output)]
    peak = int(re.findall(r"peak memory (\d+) MiB", output)[0])
    return batch * context / statistics.median(speeds[-ROUNDS:]), peak / 1024


def main() -> bool:
    peers = {
        size: {peer: warmed_up(peer, *size) for peer in targets}
        for size, targets in TARGETS.items()
    }
    if "--wait" in sys.argv:
        print(sys.stdin.read(), end="")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    met = True
    for (batch, context), targets in TARGETS.items():
        ours, peak = time_ours(batch, context)
        print(f"{batch} x {context}: anyaccel {ours * 1e3:.2f} ms, {peak:.1f} GiB")
        for peer, target in targets.items():
            step, peak = peers[batch, context][peer]
            theirs = time_theirs(step)
            row = f"{theirs * 1e3:.2f} ms, {peak:.1f} GiB, ratio {ours / theirs:.3f}"
            if target:
                holds = ours / theirs <= target
                row += f" (at most {target}: {'met' if holds else 'MISSED'})"
                met &= holds
            print(f"  {peer}: {row}", flush=True)
    return met


if __name__ == "__main__":
    sys.exit(not main())
