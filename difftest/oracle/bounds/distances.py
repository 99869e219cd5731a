"""Pairwise distances, spelt out as the norms of differences that PyTorch documents them to be."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from difftest.oracle.bounds.formulas import FORMULAS
from difftest.oracle.bounds.operation import Context

# The formula holds every difference at once, which the kernels do not.
_MOST_DIFFERENCES = 2**22


@FORMULAS("_cdist_forward")
def _between_two_sets(context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    left, right = a["x1"][..., :, None, :], a["x2"][..., None, :, :]
    if not 0 < math.prod(torch.broadcast_shapes(left.shape, right.shape)) <= _MOST_DIFFERENCES:
        return NotImplemented
    return _distance(context, left, right, a["p"])


@FORMULAS("_pdist_forward")
def _within_one_set(context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    points = a["self"]
    if not 0 < points.numel() * (len(points) - 1) // 2 <= _MOST_DIFFERENCES:
        return NotImplemented
    with _disable_current_modes():
        first, second = torch.triu_indices(len(points), len(points), 1, device=points.device)
    return _distance(context, points[first], points[second], a["p"])


def _distance(context: Context, left: Tensor, right: Tensor, order: float) -> Tensor:
    gaps = (left - right).abs()
    if order == 0:
        # Unlike a vector norm, this count keeps a NaN, and by design: pytorch/pytorch#173826.
        return torch.where(gaps.isnan(), math.nan, (left != right).to(left.dtype)).sum(-1)
    if order == math.inf:
        return gaps.amax(-1)
    if order != 2:
        return gaps.sum(-1) if order == 1 else gaps.pow(order).sum(-1).pow(1 / order)
    squares = (gaps * gaps).sum(-1)
    if context.precision.careless:
        # x.x + y.y - 2 x.y, which lets a matmul do the work, carries the rounding of its terms.
        raw = (left * left + right * right).sum(-1)
        squares = (squares + (raw - raw)).abs()
    return squares.sqrt()
