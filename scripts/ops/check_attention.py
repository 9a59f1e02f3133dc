"""Compares attention and its gradients with PyTorch's, on random shapes, masks and lengths.

Usage: check_attention.py TESTS KINDS CASES MOST_TOKENS [SEED]

TESTS is the built test program of anyaccel-ops, which takes its device from
ANYACCEL_DEVICE. KINDS are types and sizes of heads, such as bf16x64,f32x33.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from typing import Any, BinaryIO

import numpy
import torch
from torch.nn.functional import scaled_dot_product_attention

# Of the largest expected value, or of 1.
TOLERANCES = {"f32": 1e-4, "f16": 3e-3, "bf16": 2e-2}
RESULTS = ["the queries' gradient", "the keys'", "the values'", "the output"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def expected(inputs: list[Any], causal: bool, scale: float, lengths: Any) -> list[Any]:
    """PyTorch's results in f64, each sequence cut to its lengths."""
    *qkv, d_output = inputs
    results = [torch.zeros_like(tensor) for tensor in inputs]
    for sequence, (queries, keys) in enumerate(lengths):
        first = max(queries - keys, 0) if causal else 0
        if queries == 0 or keys == 0:
            continue
        spans = [slice(first, queries), slice(keys), slice(keys), slice(first, queries)]
        parts = [
            tensor[sequence, span].transpose(0, 1).requires_grad_()
            for tensor, span in zip(qkv, spans, strict=False)
        ]
        mask = torch.ones(queries - first, keys, dtype=torch.bool, device=DEVICE)
        mask = mask.tril(keys - mask.shape[0]) if causal else mask
        output = scaled_dot_product_attention(
            parts[0], parts[1], parts[2], mask, scale=scale, enable_gqa=True
        )
        seen = d_output[sequence, spans[3]].transpose(0, 1)
        found = [*torch.autograd.grad(output, parts, seen), output.detach()]
        for result, span, part in zip(results, spans, found, strict=True):
            result[sequence, span] = part.transpose(0, 1)
    return results


def check(line: bytes, file: BinaryIO) -> float:
    """The case's largest error, as a share of its tolerance."""
    name, sizes, causal, scale, lengths, text = json.loads(line)
    batch, queries, keys, heads, key_heads, size = sizes
    of_queries, of_keys = (batch, queries, heads, size), (batch, keys, key_heads, size)
    tensors = []
    for shape in [of_queries, of_keys, of_keys, of_queries] * 2:
        values = numpy.frombuffer(file.read(4 * int(numpy.prod(shape))), numpy.float32)
        tensors.append(torch.tensor(values).to(DEVICE, torch.float64).reshape(shape))
    worst = 0.0
    theirs = expected(tensors[:4], causal, scale, lengths)
    for what, found, wanted in zip(RESULTS, tensors[4:], theirs, strict=True):
        if found.numel() > 0:
            bound = TOLERANCES[name.split("::")[-1]] * max(wanted.abs().max().item(), 1)
            share = (found - wanted).abs().nan_to_num(torch.inf).max().item() / bound
            if share > 1:
                print(f"{what} is {share:.3g} tolerances off in {name} for {text}")
            worst = max(worst, share)
    return worst


def main(tests: str, kinds: str, cases: str, most_tokens: str, seed: str = "0") -> bool:
    warnings.filterwarnings("ignore", ".*no current CUDA context")
    with tempfile.NamedTemporaryFile() as cases_file:
        settings = {"KINDS": kinds, "CASES": cases, "MOST_TOKENS": most_tokens}
        settings |= {"SEED": seed, "FILE": cases_file.name}
        command = [tests, "--ignored", "--nocapture", "-q", "write_cases_for_python"]
        subprocess.run(command, env=os.environ | settings, check=True)
        with open(cases_file.name, "rb") as file:
            shares = [check(line, file) for line in iter(file.readline, b"")]
    print(f"{len(shares)} cases; the worst error is {max(shares):.2f} of its tolerance")
    return len(shares) == int(cases) * len(kinds.split(",")) and max(shares) <= 1


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
