"""Times sampling from the 124M model in f32, by `gpt` and by transformers."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peer
import torch
import transformers
from program import GPT, SMALL, run

PROMPT, TOKENS, TEMPERATURE = "The ", 500, 0.8


def make_folder(scratch: Path) -> Path:
    """Random weights, a whole vocabulary, and no token that ends a text."""
    folder = scratch / "model"
    config = transformers.GPT2Config(bos_token_id=None, eos_token_id=None)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    run("train", "--device", "cpu", "--steps", 1, *SMALL, "--save", scratch / "bytes")
    tokenizer = json.loads((scratch / "bytes/tokenizer.json").read_text("utf-8"))
    words = {f"Ġ{token}": token for token in range(256, config.vocab_size)}
    tokenizer["model"]["vocab"] |= words
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def time_ours(folder: Path, device: str) -> float:
    """From the prompt's appearance, when the model is loaded, to the last token's."""
    options = ["--device", device, "--tokens", TOKENS, "--temperature", TEMPERATURE]
    command = [GPT, "sample", "--model", folder, PROMPT, *options]
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, bufsize=0
    ) as ours:
        assert ours.stdout
        times = []
        while ours.stdout.read(4096):
            times.append(time.perf_counter())
    assert ours.returncode == 0
    return times[-1] - times[0]


def time_theirs(model: Any, tokens: int) -> float:
    prompt = torch.tensor([list(PROMPT.encode())], device=model.device)
    settings = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0}
    began = time.perf_counter()
    text = model.generate(prompt, max_new_tokens=tokens, **settings).tolist()[0]
    assert len(text) == len(PROMPT) + tokens
    return time.perf_counter() - began


def seconds_for_a_token(devices: list[str]) -> Iterator[tuple[str, float, float]]:
    """For each device, ours and theirs."""
    if not devices:
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = make_folder(Path(scratch))
        for device in devices:
            ours = time_ours(folder, device)
            model = peer.load(folder).to(device)
            time_theirs(model, 10)
            yield device, ours / TOKENS, time_theirs(model, TOKENS) / TOKENS
