"""Bounds for an operator with no rule and no formula: see how far its results move when its operands do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from difftest.inputs.domains import is_inexact
from difftest.oracle.arithmetic import all_finite
from difftest.oracle.bounds.operation import Operation
from difftest.oracle.exemptions import OVERFLOW, SINGULARITY, UNSURE_INTEGER
from difftest.oracle.ledger import OPEN, distance, rounding

_TRIALS = 3
# A few random directions understate the worst one.
_MARGIN = 4


def perturbed(operation: Operation) -> Sequence[Tensor | None]:
    precision = operation.precision
    data = {key: tensor for key, tensor in operation.operands.items() if is_inexact(tensor.dtype)}
    bounds = [torch.zeros_like(result, dtype=torch.float64) for result in operation.results]
    ledger = operation.ledger
    is_open = not all(map(all_finite, operation.bounds.values()))
    if is_open or ledger.grants(UNSURE_INTEGER, any(key not in data for key in operation.bounds)):
        return [bound + OPEN for bound in bounds]
    relative = precision.unit * precision.roundings[2]
    # With no floating result, the operator only compares, and exact operands earn no slack.
    own = relative if any(is_inexact(result.dtype) for result in operation.results) else 0.0
    random = torch.Generator().manual_seed(0)
    for _ in range(_TRIALS if data else 0):
        steps = {}
        for key, tensor in data.items():
            direction = torch.rand(tensor.shape, generator=random, dtype=torch.float64).to(tensor.device) - 0.5
            # A grid's coordinates are rounded after they are shifted by 1.
            size = (tensor.abs().nan_to_num_(0.0, 0.0) + (key[0] == "grid")) * own + operation.bounds.get(key, 0.0)
            steps[key] = size * (direction + direction.sign() / 2)
        for sign in (1, -1):
            try:
                moved = operation.rerun({key: tensor + sign * steps[key] for key, tensor in data.items()})
            except RuntimeError:  # the operands lie at the edge of the operator's domain
                continue
            for position, (new, old) in enumerate(zip(moved, operation.results, strict=True)):
                if new.shape == old.shape:
                    bounds[position] = torch.maximum(bounds[position], distance(new, old) * _MARGIN)
    sizes = [tensor.abs().nan_to_num_(0.0, 0.0) for tensor in data.values() if tensor.numel()]
    may_overflow = any(4 * size.sum() > precision.largest and size.max() > precision.largest / 16 for size in sizes)
    for position, (bound, result) in enumerate(zip(bounds, operation.results, strict=True)):
        if not all_finite(bound) and not ledger.grants(SINGULARITY, bound == OPEN):
            bound.nan_to_num_(posinf=0.0)
        if is_inexact(result.dtype) and result.numel():
            # For some elements the random directions all happen to be harmless.
            bound += bound.nan_to_num(0.0, 0.0).median()
            # Such kernels are accurate relative to the whole result, not to each element.
            size = result.abs().nan_to_num_(0.0, 0.0)
            typical = (
                4 * size.max()
                if precision.careless and precision.unit == precision.fine_unit
                else size.square_().mean().sqrt()
            )
            bound += (
                rounding(result, relative, precision.smallest + precision.flush_below)
                + 2 * relative * typical
                + (OPEN if ledger.grants(OVERFLOW, may_overflow) else 0)
            )
            if not all_finite(result):
                bound.masked_fill_(~result.isfinite() & (bound < OPEN), 0.0)
                bounds[position] = ledger.either_not_finite(bound, ~result.isfinite())
    return bounds
