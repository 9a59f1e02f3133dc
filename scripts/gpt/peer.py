"""What `gpt` does, done by PyTorch and transformers."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def load(folder: Path) -> Any:
    """The model, with dropout off."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model.eval()


def encode(folder: Path, text: Path) -> list[int]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return list(tokenizer(text.read_text("utf-8"), add_special_tokens=False).input_ids)


def loss_of(model: Any, ids: Any) -> Any:
    logits = model(ids[:, :-1], use_cache=False).logits
    return cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())


def evaluate(model: Any, ids: list[int]) -> float:
    context, total = model.config.n_positions, 0.0
    for start in range(0, len(ids) - 1, context):
        piece = ids[start : start + context + 1]
        with torch.no_grad():
            total += loss_of(model, torch.tensor([piece])).item() * (len(piece) - 1)
    return total / (len(ids) - 1)


def draw(ids: list[int], step: int, batch: int, context: int, seed: int) -> Any:
    """The batch of a step, which counts from 0."""
    numbers = [(seed << 32) + step * batch + sequence for sequence in range(batch)]
    fractions = [number * 0x9E3779B97F4A7C15 % 2**64 for number in numbers]
    starts = [fraction * (len(ids) - context) >> 64 for fraction in fractions]
    return torch.tensor([ids[start : start + context + 1] for start in starts])


def adamw(model: Any, rate: float) -> Any:
    matrices = [tensor for tensor in model.parameters() if tensor.dim() == 2]
    vectors = [tensor for tensor in model.parameters() if tensor.dim() == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, rate, (0.9, 0.95), weight_decay=0.1, fused=True)


def train(
    model: Any,
    ids: list[int],
    steps: int,
    batch: int,
    context: int,
    seed: int = 0,
    rate: float | None = None,
) -> list[float]:
    """Each step's loss. On a GPU it computes in bf16."""
    optimizer = adamw(model, rate or 0.15 / max(model.config.n_embd, 150))
    warm_up = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min(n + 1, 20) / 20
    )
    losses = []
    for step in range(steps):
        tokens = draw(ids, step, batch, context, seed).to(model.device)
        with torch.autocast(model.device.type, torch.bfloat16, tokens.is_cuda):
            loss = loss_of(model, tokens)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        warm_up.step()
        losses.append(loss.item())
    return losses
