"""Checks for results that have more than one right answer: indices of ties, and random samples."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from difftest.aten.dtypes import workable
from difftest.aten.tables import Table, Trait
from difftest.oracle.expected import Distribution, Expected, Positions
from difftest.oracle.ledger import OPEN

# The chance that the test rejects a sample from the right distribution.
_FALSE_ALARM = 1e-9
# How many of the last dimensions an index counts through.
_POOLED = Table({"max_pool2d_with_indices adaptive_max_pool2d": 2, "max_pool3d_with_indices adaptive_max_pool3d": 3})
# No index occurs twice in a lane.
_DISTINCT = Trait("topk sort argsort")
_ANYTHING = Distribution(None, False)
_DISTRIBUTIONS: Table[Callable[[dict[str, Any]], Distribution]] = Table(
    {
        "bernoulli": lambda a: Distribution((0, 1), True),
        "rand rand_like": lambda a: Distribution((0, 1), False),
        "multinomial": lambda a: Distribution((0, a["self"].shape[-1] - 1), True),
        "uniform": lambda a: Distribution((a["from"], a["to"]), False),
        "randint randint_like": lambda a: (
            Distribution((a.get("low", 0), a["high"] - 1), True) if isinstance(a["high"], int) else _ANYTHING
        ),
    }
)


def positions(op: OpOverload, a: dict[str, Any], indices: Tensor, bound: Tensor | None) -> Positions:
    """The rule for `indices`, a result of the call, whose operand has this bound."""
    source = a["self"]
    bound = None if bound is None else bound.expand(source.shape)
    if pooled := _POOLED.get(op):
        lead = source.dim() - pooled
        view, shape, dim = (*source.shape[:lead], math.prod(source.shape[lead:])), (*indices.shape[:lead], -1), -1
    elif a.get("dim") is None or source.dim() == 0:
        view, shape, dim = (source.numel(),), (-1,), -1
    else:
        view, dim = tuple(source.shape), a["dim"] % source.dim()
        shape = (*view[:dim], -1, *view[dim + 1 :])

    def lined_up(tensor: Tensor) -> Tensor:
        lanes = tensor.reshape(view).movedim(dim, -1)
        return lanes.to(workable(tensor.dtype), memory_format=torch.contiguous_format, copy=True)

    distinct = op in _DISTINCT
    return Positions(
        lined_up(source), None if bound is None else lined_up(bound), shape, dim, distinct, a.get("sorted", True)
    )


def _lanes(rule: Positions, indices: Tensor) -> Tensor:
    return indices.reshape(rule.shape).movedim(rule.dim, -1)


def _is_anywhere(rule: Positions) -> Tensor | bool:
    """The lanes with an element that is open, or that may as well be NaN as infinite."""
    if rule.bound is None:
        return False
    return ((rule.bound == OPEN) | (~rule.source.isfinite() & (rule.bound > 0))).any(-1, keepdim=True)


def unsure(rule: Positions, indices: Tensor) -> Tensor:
    """The bound with which later calls see the indices: open wherever another element could have been chosen."""
    source = rule.source.double().nan_to_num(math.inf, math.inf, -math.inf)
    chosen = source.gather(-1, _lanes(rule, indices)).contiguous()
    slack = 0.0 if rule.bound is None else 2 * rule.bound.amax(-1, keepdim=True)
    ordered = source.sort(-1).values
    rivals = torch.searchsorted(ordered, chosen + slack, right=True) - torch.searchsorted(ordered, chosen - slack)
    return (
        torch.where((rivals != 1) | (not rule.ordered) | _is_anywhere(rule), OPEN, 0.0)
        .movedim(-1, rule.dim)
        .reshape(indices.shape)
    )


def accept_ties(rule: Positions, got: Tensor, wanted: Tensor) -> Tensor:
    """The reference's indices, with the backend's in their place wherever those are as good."""
    if not got.numel():
        return wanted
    lanes, right = _lanes(rule, got), _lanes(rule, wanted)
    valid = (lanes >= 0) & (lanes < rule.source.shape[-1])
    safe = lanes * valid
    theirs, ours = rule.source.gather(-1, safe), rule.source.gather(-1, right)
    if not rule.ordered:
        ours = ours.sort(-1).values.gather(-1, theirs.argsort(-1).argsort(-1))
    good = (theirs == ours) | (theirs.isnan() & ours.isnan())
    if rule.bound is not None:
        slack = rule.bound.gather(-1, safe) + rule.bound.gather(-1, right)
        if rule.distinct:  # an unsure element that changes its place in the order moves the sure ones along
            slack = torch.maximum(slack, rule.bound.amax(-1, keepdim=True))
        good |= ((theirs.double() - ours.double()).abs() <= slack) | _is_anywhere(rule)
    if rule.distinct:
        ascending, order = lanes.sort(-1)
        repeated = torch.zeros_like(valid).scatter_(-1, order[..., 1:], ascending[..., 1:] == ascending[..., :-1])
        # Of two equal indices, the one that differs from the reference's is to blame.
        earlier = torch.zeros_like(valid).scatter_(-1, order[..., :-1], ascending[..., 1:] == ascending[..., :-1])
        good &= ~(repeated | earlier)
    return torch.where(good & valid, lanes, right).movedim(-1, rule.dim).reshape(wanted.shape)


def distribution(op: OpOverload, a: dict[str, Any]) -> Distribution:
    rule = _DISTRIBUTIONS.get(op)
    return rule(a) if rule else _ANYTHING


def sample_problem(rule: Distribution, got: Tensor, expected: Expected) -> str | None:
    """Why the sample cannot be from the reference's distribution, if it cannot."""
    if not got.numel():
        return None
    theirs, ours = (t.real.flatten().double() for t in (got, expected.value.to(expected.dtype)))
    if rule.support is not None:
        low, high = torch.tensor(rule.support, dtype=torch.float64).to(expected.dtype).real.tolist()
        impossible = ~((theirs >= low) & (theirs <= high)) | (rule.integral & (theirs != theirs.round()))
        if impossible.any():
            count, example = int(impossible.sum()), float(theirs[impossible][0])
            return f"{count:,} of {got.numel():,} random elements have a value that cannot occur, such as {example:g}"
    theirs, ours = (sample.nan_to_num(math.inf, math.inf, -math.inf).sort().values for sample in (theirs, ours))
    # The same draw, scaled and rounded by two backends, may differ in its last digits.
    slack = 4 * torch.finfo(expected.dtype).eps if expected.dtype.is_floating_point else 0.0
    ranks = torch.arange(1, len(ours) + 1, device=ours.device)
    gap = max(
        float((ranks - torch.searchsorted(b, a + a.abs().nan_to_num(0.0, 0.0) * slack, right=True)).max())
        for a, b in ((theirs, ours), (ours, theirs))
    ) / len(ours)
    if gap <= math.sqrt(-math.log(_FALSE_ALARM / 2) / len(ours)):
        return None
    return (
        f"the {got.numel():,} random elements have the wrong distribution: their mean is {float(theirs.mean()):.4g}, "
        f"the reference's is {float(ours.mean()):.4g}, and the distributions differ by {gap:.2f}"
    )
