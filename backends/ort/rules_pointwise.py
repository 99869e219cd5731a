"""Elementwise operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from difftest.backend import foreach_forms, single_calls

from .rules import rewrites, widened

aten = torch.ops.aten


@rewrites(aten.silu_backward.default, "exp and arithmetic", always=True)
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    wide = widened(x)
    # ONNX Runtime's Sigmoid is a polynomial whose error is absolute, and the factor x would magnify it.
    sigmoid = (1 + (-wide).exp()).reciprocal()
    return (widened(grad) * sigmoid * (1 + wide * (1 - sigmoid))).to(torch.promote_types(grad.dtype, x.dtype))


def _one_by_one(op: OpOverload) -> Callable[..., Any]:
    def rule(*arguments: Any) -> tuple[Tensor, ...]:
        calls = single_calls(op, dict(zip((each.name for each in op._schema.arguments), arguments, strict=True)))
        results = tuple(single(*args, **kwargs) for single, args, kwargs in calls)
        return results if op._schema.returns else ()

    return rule


for _op, _single in foreach_forms().items():
    rewrites(_op, f"one {_single} for each tensor")(_one_by_one(_op))
