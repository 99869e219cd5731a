"""Elementwise operators."""

import torch
from torch import Tensor

from .rules import rewrites, widened

aten = torch.ops.aten


@rewrites(aten.silu_backward.default, "exp and arithmetic", always=True)
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    wide = widened(x)
    # ONNX Runtime's Sigmoid is a polynomial whose error is absolute, and the factor x would magnify it.
    sigmoid = (1 + (-wide).exp()).reciprocal()
    return (widened(grad) * sigmoid * (1 + wide * (1 - sigmoid))).to(torch.promote_types(grad.dtype, x.dtype))
