"""A linear layer's passes in bf16, as eager PyTorch's autograd runs them."""

from collections.abc import Callable

import torch


def layer(
    device: str, name: str, rows: int, inputs: int, outputs: int
) -> Callable[[], object]:
    x, weights, bias, d_y = (
        torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(-1, 1)
        for shape in [(rows, inputs), (inputs, outputs), (outputs,), (rows, outputs)]
    )
    aten, wide = torch.ops.aten, torch.float32
    calls: dict[str, Callable[[], object]] = {
        "forward": lambda: torch.addmm(bias, x, weights),
        "gelu": lambda: torch._addmm_activation(bias, x, weights, use_gelu=True),
        "gelu, keeping its input": lambda: aten.gelu(
            torch.addmm(bias, x, weights), approximate="tanh"
        ),
        "gradient through gelu": lambda: aten.gelu_backward(
            d_y @ weights.T, x, approximate="tanh"
        ),
        "gradients of weights and bias": lambda: (
            torch.mm(x.T, d_y, out_dtype=wide),
            d_y.sum(0, dtype=wide),
        ),
    }
    return calls[name]
