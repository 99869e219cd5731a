"""What a mixture of experts routes its tokens with: histograms, and matmuls over groups of rows."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from difftest.aten.tables import Table
from difftest.oracle.bounds.formulas import FORMULAS
from difftest.oracle.bounds.operation import Context, Operation, Rule
from difftest.oracle.exemptions import OVERFLOW, UNSURE_INTEGER
from difftest.oracle.ledger import OPEN

RULES: Table[Rule] = Table()


def grouped_product(a: dict[str, Any]) -> Tensor:
    """`_grouped_mm` in any dtype. What lies past the last group is never written."""
    left, right, offsets = a["self"], a["mat2"], a["offs"]
    if offsets is None:
        return torch.bmm(left, right)
    with _disable_current_modes():
        ends = [0, *offsets.tolist()]
    groups = list(enumerate(slice(*pair) for pair in pairwise(ends)))
    if left.dim() == right.dim():
        result = torch.stack([left[:, part] @ right[part] for _, part in groups])
    elif left.dim() == 2:
        result = left.new_empty(len(left), right.shape[-1])
        for group, part in groups:
            result[part].copy_(left[part] @ right[group])
    else:
        result = left.new_empty(left.shape[1], right.shape[-1])
        for group, part in groups:
            result[:, part].copy_(left[group] @ right[:, part])
    return result


@FORMULAS("_grouped_mm")
def _grouped_mm(context: Context, op: OpOverload, a: dict[str, Any]) -> Tensor:
    """Also gives the reference its values."""
    result, offsets = grouped_product(a), a["offs"]
    with _disable_current_modes():
        ends = [0] if offsets is None else [0, *offsets.tolist()]
        if ends != sorted(ends) or (offsets is not None and context.operand_bound(offsets) is not None):
            context.ledger.leave_open(UNSURE_INTEGER, result)
    return result


@RULES("histc")
def _histogram(operation: Operation) -> Sequence[Tensor | None]:
    """A value's bin comes from rounded arithmetic, so one that is next to an edge may be counted on either side."""
    a, precision, (counts,) = operation.arguments, operation.precision, operation.results
    values = a.self.double().flatten()
    known = operation.bounds.get(("self", 0), torch.zeros_like(a.self)).double().flatten()
    if not values.numel():
        return [None]
    low, high, moved = a.min, a.max, 0.0
    if low == high:
        low, high, moved = float(values.min()), float(values.max()), float(known.max())
        low, high = (low - 1, high + 1) if low == high else (low, high)
    if (known == OPEN).any() or operation.ledger.grants(OVERFLOW, (high - low) * a.bins > precision.largest):
        return [torch.full_like(counts, OPEN, dtype=torch.float64)]
    width = (high - low) / a.bins
    edges = low + width * torch.arange(a.bins + 1, dtype=torch.float64, device=values.device)
    slack = known + moved + 8 * precision.unit * max(abs(low), abs(high))
    # An exact value is surely counted if it is the first or last edge, or lies on an edge that takes no rounding.
    is_plain = math.frexp(width)[0] == 0.5 and low % width == 0
    on_edge = torch.isin(values, edges) if is_plain else (values == low) | (values == high)
    unsure = values.isfinite() & ~(on_edge & (known + moved == 0))
    starts, stops = ((values + sign * slack)[unsure].sort().values for sign in (-1, 1))
    near = (torch.searchsorted(starts, edges, right=True) - torch.searchsorted(stops, edges)).double()
    # A count that is kept in a float stops growing where adding 1 rounds away.
    stuck = (counts.double() - 1 / precision.sum_unit).clamp(min=0)
    return [near[:-1] + near[1:] + stuck]
