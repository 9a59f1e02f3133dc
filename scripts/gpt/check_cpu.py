"""Checks `gpt` on the CPU backend against transformers, and how it saves and fails.

Usage: check_cpu.py GPT2_FOLDER [CHECK]...
"""

import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import folders
import peer
import saves
import texts
import torch
import transformers
from program import SMALL, TEXT, agree, evaluate, losses_in, refused, run, train
from safetensors.torch import load_file, save_file


def real_weights(gpt2: Path, scratch: Path) -> None:
    model, ids = peer.load(gpt2), peer.encode(gpt2, TEXT)
    agree("GPT-2, eval", [evaluate(gpt2, TEXT)], [peer.evaluate(model, ids)], 1e-3)

    prompt = "Zoë said that the café"
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2)
    given = tokenizer(prompt, return_tensors="pt")
    theirs = model.generate(**given, max_new_tokens=6, do_sample=False)
    ours = run("sample", "--model", gpt2, prompt, "--tokens", 6, "--temperature", 0)
    assert ours == tokenizer.decode(theirs[0]) + "\n", ours

    ours_losses = train("--model", gpt2, "--steps", 5, "--batch", 2, "--context", 32)
    agree("GPT-2, five steps", ours_losses, peer.train(model, ids, 5, 2, 32), 1e-3)


def other_shapes(gpt2: Path, scratch: Path) -> None:
    """Every option of a GPT-2 model, odd sizes, and sequences of several tiles."""
    run("train", "--steps", 1, *SMALL, "--save", scratch / "bytes")
    odd = {"n_embd": 15, "n_head": 3, "n_inner": 21, "activation_function": "relu"}
    untied = {"tie_word_embeddings": False, "activation_function": "gelu"}
    scales = {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}
    ids = list(TEXT.read_bytes())
    changes: Any
    for name, changes, context, dtype, warp in [
        ("odd", odd | scales, 37, torch.float16, "32"),
        ("untied", untied | {"layer_norm_epsilon": 0.01}, 20, torch.bfloat16, "32"),
        ("long", {"n_embd": 136, "n_layer": 1}, 531, torch.float32, "64"),
    ]:
        sizes = {"vocab_size": 259, "n_embd": 24, "n_head": 2, "n_layer": 2}
        config = transformers.GPT2Config(
            n_positions=context, initializer_range=0.2, **(sizes | changes)
        )
        torch.manual_seed(0)
        folder, saved = scratch / name, scratch / f"{name}-trained"
        transformers.GPT2LMHeadModel(config).to(dtype).save_pretrained(folder)
        shutil.copy(scratch / "bytes/tokenizer.json", folder)
        ours = train(
            *["--model", folder, "--save", saved, "--learning-rate", 0.03],
            *["--steps", 8, "--batch", 3, "--context", context, "--seed", 7],
            ranks=2,
            ANYACCEL_CPU_WARP_SIZE=warp,
        )
        model = peer.load(folder)
        theirs = peer.train(model, ids, 8, 3, context, seed=7, rate=0.03)
        ours += [evaluate(saved, TEXT), peer.evaluate(peer.load(saved), ids)]
        agree(f"{name} model", ours, theirs + [peer.evaluate(model, ids)] * 2, 1e-3)

        # The cache gives what whole passes do, also once the text outgrows the context.
        text, model = list(b"The cache of keys"), peer.load(saved)
        for _ in range(30):
            logits = model(torch.tensor([text[-context:]])).logits
            text.append(int(logits[0, -1, :256].argmax()))
        greedy = ["--tokens", 30, "--temperature", 0]
        sampled = run("sample", "--model", saved, "The cache of keys", *greedy)
        assert sampled == bytes(text).decode() + "\n", (sampled, bytes(text))


def tiny(gpt2: Path, scratch: Path) -> None:
    starts = []
    for warp in ["32", "64"]:
        began = time.monotonic()
        output = run(
            "train",
            "--log-every=1",
            "--save",
            scratch / warp,
            ANYACCEL_CPU_WARP_SIZE=warp,
        )
        losses = losses_in(output)
        print(f"warps of {warp}: {losses[-1]} in {time.monotonic() - began:.0f} s")
        assert output.endswith(f"\nfinal loss {losses[-1]:.4f}\n"), output
        assert 5.4 < losses[0] < 5.7 and losses[-1] < 2.3, losses
        # Training magnifies the rounding of atomic sums, so any two runs part in the end.
        starts.append(losses[:100])
    agree("warps of 32 and 64", starts[0], starts[1], 1e-3)

    text = scratch / "every letter.txt"
    text.write_bytes("".join(map(chr, range(14, 0x800))).encode())
    assert peer.encode(scratch / "32", text) == list(text.read_bytes())
    sampled = run("sample", "--model", scratch / "32", "The ", "--tokens", 80)
    assert sampled.startswith("The ") and len(sampled) > 70, sampled

    # At a large model's rate, a step is far less than bf16 can show in a gain.
    slowly = ["--steps", 40, *SMALL, "--learning-rate", 2e-4]
    agree("bf16 and f32", train(*slowly, "--precision", "bf16"), train(*slowly), 1e-3)


def bad_input(gpt2: Path, scratch: Path) -> None:
    good, other, bad = scratch / "good", scratch / "other", scratch / "bad"
    for folder in [good, other]:
        run("train", "--steps", 1, *SMALL, "--save", folder)

    def refused_with(name: str, contents: bytes | None, cause: str) -> None:
        shutil.copytree(good, bad, dirs_exist_ok=True)
        (bad / name).unlink()
        if contents is not None:
            (bad / name).write_bytes(contents)
        refused(cause, "train", "--model", bad)

    weights, moments = "model.safetensors", "optimizer.safetensors"
    for name in ["config.json", "tokenizer.json", weights, moments]:
        whole = (good / name).read_bytes()
        for contents in [None, b"", whole[:20], whole[:-9]]:
            refused_with(name, contents, name)
    refused_with(moments, (other / moments).read_bytes(), "was not saved with")
    run("train", "--model", bad, "--steps", 1, *SMALL, "--new-optimizer")
    refused_with(
        "tokenizer.json", (gpt2 / "tokenizer.json").read_bytes(), "50257 tokens"
    )
    later = (good / weights).read_bytes().replace(b'version\\":2', b'version\\":3')
    refused_with(weights, later, "of format 3")
    tensors = load_file(good / weights)
    tensors["transformer.ln_f.bias"] = torch.full([64], torch.nan)
    save_file(tensors, scratch / weights)
    refused_with(weights, (scratch / weights).read_bytes(), "not finite")
    config = json.loads((good / "config.json").read_text())
    for field, value, cause in [
        ("n_embd", 32, "makes it [256, 32]"),
        ("n_layer", 1, "more layers"),
        ("n_layer", 3, "lacks transformer.h.2"),
        ("n_layer", 10**12, "n_layer must be"),
        ("n_head", 0, "n_head must be"),
        ("n_head", 5, "must divide"),
        ("model_type", "llama", 'model_type is "llama"'),
        ("activation_function", "silu", "activation_function: unknown variant `silu`"),
        ("n_embd", "64", "n_embd: invalid type"),
        ("hidden_size", -1, "hidden_size must be"),
        ("eos_token_id", ["end"], "eos_token_id: expected"),
        ("transformers_weights", f"../good/{weights}", "outside it"),
    ]:
        refused_with("config.json", json.dumps(config | {field: value}).encode(), cause)
    settings = b'{"add_prefix_space": "no"}'
    refused_with("tokenizer_config.json", settings, "add_prefix_space: invalid type")
    tokenizer = json.loads((good / "tokenizer.json").read_text())
    tokenizer["model"]["merges"] = ["Ā Ā"]
    refused_with("tokenizer.json", json.dumps(tokenizer).encode(), "for the merge")

    (scratch / "short").write_bytes(b"a")
    (scratch / "latin-1").write_bytes("café au lait".encode("latin-1"))
    refused("cannot read", "train", scratch / "missing")
    refused("has 1 tokens", "train", scratch / "short")
    refused("too short", "eval", "--model", good, scratch / "short")
    refused("not UTF-8", "eval", "--model", gpt2, scratch / "latin-1")
    refused("prompt is empty", "sample", "--model", good, "")
    refused("from 1 to 64", "train", "--context", 65)
    refused("--batch must be", "train", "--batch", 2**62)
    refused("another shape", "train", "--model", good, "--preset", "gpt2")
    refused("cannot make", "train", "--save", scratch / "short")


if __name__ == "__main__":
    os.environ["ANYACCEL_DEVICE"] = "cpu"
    checks = [real_weights, other_shapes, tiny, bad_input]
    for check in checks + folders.CHECKS + texts.CHECKS + saves.CHECKS:
        if check.__name__ in sys.argv[2:] or not sys.argv[2:]:
            began = time.monotonic()
            with tempfile.TemporaryDirectory() as temporary:
                check(Path(sys.argv[1]), Path(temporary))
            print(f"{check.__name__} passed in {time.monotonic() - began:.0f} s")
