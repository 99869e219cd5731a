"""Bounds for resampling. Its weights come from coordinates, whose rounding grows with the size of the image."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from difftest.aten import traits
from difftest.aten.tables import Table
from difftest.oracle.arithmetic import all_finite
from difftest.oracle.bounds.opaque import perturbed
from difftest.oracle.bounds.operation import Alternatives, Operation, Rule
from difftest.oracle.exemptions import OVERFLOW, ZERO_TIMES_INFINITY
from difftest.oracle.ledger import OPEN, plus

RULES: Table[Rule] = Table()
_BILINEAR, _BICUBIC, _BORDER = 0, 2, 1
# A cubic weight is a polynomial whose terms reach 6 and cancel. This is the error of all of a pixel's, in roundings.
_CUBIC_WEIGHTS = 32
# A neighbour of weight 0 is multiplied by one kernel and skipped by another. A weight above this is not 0 in any.
_SURE_WEIGHT = 2**-6


def _nearby(sizes: Tensor, reach: int) -> Tensor:
    """The largest value within `reach` of each pixel."""
    pool = (torch.max_pool1d, torch.max_pool2d, torch.max_pool3d)[sizes.dim() - 3]
    return pool(sizes, 2 * reach + 1, 1, reach) if sizes.numel() else sizes


@RULES("grid_sampler_2d grid_sampler_3d")
def _sampled(operation: Operation) -> Sequence[Tensor | None]:
    """Their formulas index by rounded coordinates, which would leave every element open."""
    (bound,), a = perturbed(operation), operation.arguments
    if not all_finite(a.input):
        (result,) = operation.results
        weight = operation.op(
            (~a.input.isfinite()).double(), a.grid, a.interpolation_mode, a.padding_mode, a.align_corners
        )
        bound = operation.ledger.opened(ZERO_TIMES_INFINITY, bound, result.isnan() & (weight.abs() <= _SURE_WEIGHT))
    if a.interpolation_mode != _BICUBIC or not operation.precision.careless:
        return [bound]
    sizes = _nearby(a.input.abs().nan_to_num_(0.0, 0.0), 2)
    around = operation.op(sizes, a.grid.nan_to_num(0.0), _BILINEAR, a.padding_mode or _BORDER, a.align_corners)
    return [plus(bound, around.nan_to_num_(0.0) * _CUBIC_WEIGHTS * operation.precision.unit)]


def _resampled(operation: Operation, reach: int = 1) -> Sequence[Tensor | None]:
    (key, image), (result,) = next(iter(operation.operands.items())), operation.results
    precision = operation.precision
    if not image.is_floating_point():
        # Bytes are resampled in fixed point, and rounded again after the pass along each dimension.
        passes = torch.full_like(result, image.dim() - 2, dtype=torch.float64) if precision.careless else None
        return perturbed(operation) if operation.bounds else [passes]

    def influence(sizes: Tensor) -> Tensor:
        spread = operation.rerun({key: _nearby(sizes, reach)})[0].abs()
        return _nearby(spread, 1) if operation.op in traits.BACKWARD else spread

    scale = influence(image.abs().nan_to_num_(0.0, 0.0))
    terms = 4 * max(1.0, image.numel() / max(result.numel(), 1))
    side = max(*image.shape[2:], *result.shape[2:])
    bound = scale * (precision.unit * (terms + 4) + precision.fine_unit * 4 * side) * reach + precision.smallest
    bound.nan_to_num_(OPEN, OPEN)
    operation.let_escape(OVERFLOW, 0, 4 * scale > precision.largest)
    unsure = ~image.isfinite()
    if key in operation.bounds:
        bound += reach * influence(operation.bounds[key].nan_to_num(posinf=0.0))
        bound.masked_fill_(influence((operation.bounds[key] == OPEN).double()) > 0, OPEN)
    if not all_finite(image):
        certain = operation.rerun({key: unsure.double()})[0].abs() > _SURE_WEIGHT
        near = ~certain & (influence(unsure.double()) > 0)
        skipping = operation.rerun({key: image.nan_to_num(0.0, 0.0, 0.0)})[0]
        other = torch.where(near & ~result.isfinite(), skipping, result)
        operation.alternatives.append(Alternatives(ZERO_TIMES_INFINITY, 0, [other], bound, is_complete=False))
        operation.let_escape(ZERO_TIMES_INFINITY, 0, near)
        bound = bound.masked_fill(~result.isfinite() & (bound < OPEN), 0.0)
        bound = operation.ledger.either_not_finite(bound, certain)
    return [bound]


RULES(
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d "
    "upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward"
)(_resampled)
RULES("upsample_bicubic2d upsample_bicubic2d_backward")(partial(_resampled, reach=3))
