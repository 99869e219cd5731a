"""Operators whose kernels take no f64, as functions that do."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from difftest.aten.attention import CUDA_FORWARD, ON_CUDA, Attention, as_returned
from difftest.aten.scaled_mm import scaled_product
from difftest.aten.schema import bind
from difftest.aten.tables import Arguments


def in_any_dtype(op: OpOverload) -> Callable[..., Any]:
    """The operator, or its formula if it is `_scaled_mm` or one of CUDA's attention kernels."""

    def attention(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        a = Arguments(**bind(op, args, kwargs))
        call = Attention(op, a)
        return as_returned(op, a, call.forward() if op in CUDA_FORWARD else call.backward())

    if op is torch.ops.aten._scaled_mm.default:
        return lambda *args, **kwargs: scaled_product(bind(op, args, kwargs))
    return attention if op in ON_CUDA else op
