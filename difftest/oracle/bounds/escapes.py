"""What a primitive gives when an operand takes one of its escapes, as after an overflow."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from difftest.aten.tables import Table, Trait
from difftest.inputs.domains import is_inexact
from difftest.oracle.bounds.operation import Key, Operation
from difftest.oracle.ledger import ANY_ESCAPE, ESCAPES, OPEN, distance, escapes_of, plus
from difftest.oracle.scans import any_of, is_finite, is_greater

# The escape with which an element drops out of the running, so that any of the others may win.
_LOSES = Table({"amax max.default": -math.inf, "amin min.default": math.inf})
# They rank their elements, and any of those may take an escape while the others do not.
_RANKS = Trait("aminmax median.default nanmedian.default")
_CHOOSES = Trait("maximum minimum max.other min.other fmax fmin clamp clamp_min clamp_max")


def can_follow(operation: Operation) -> bool:
    """Whether a few trials show all that the escapes lead to."""
    if operation.op in _RANKS or any(not operation.operands[key].is_floating_point() for key in operation.bounds):
        return False
    if (losing := _LOSES.get(operation.op)) and any(any_of(e & ESCAPES[losing]) for e in operation.escapes.values()):
        return False
    return all(result.is_floating_point() or result.dtype == torch.bool for result in operation.results)


def _taking(operation: Operation, key: Key, escape: float) -> Tensor | None:
    where = (operation.escapes[key] & ESCAPES[escape]).bool()
    return operation.operands[key].masked_fill(where, escape) if any_of(where) else None


def _trials(operation: Operation, combined: bool) -> Iterator[dict[Key, Tensor]]:
    options = {key: [_taking(operation, key, escape) for escape in ESCAPES] for key in operation.escapes}
    each = ([None, *(t for t in taken if t is not None)] for taken in options.values())
    for chosen in itertools.product(*each) if combined else zip(*options.values(), strict=True):
        if changes := {key: tensor for key, tensor in zip(options, chosen, strict=True) if tensor is not None}:
            yield changes


def follow(operation: Operation, bounds: list[Tensor | None], is_map: bool, is_sum: bool) -> None:
    """Widen the bounds to the finite results of the escapes, and add the others to the results' escapes."""
    if is_sum:
        # Each term may take any of its escapes, so all that matters is which sums they reach.
        ones = {key: torch.ones_like(t) for key, t in operation.operands.items() if is_inexact(t.dtype)}
        marked = ones | {key: ones[key].masked_fill(e != 0, math.nan) for key, e in operation.escapes.items()}
        for position, reached in enumerate(operation.rerun(marked)):
            operation.escape(position, reached.isnan() * ANY_ESCAPE)
        return
    trials = [operation.rerun(changes) for changes in _trials(operation, is_map)]
    for position, result in enumerate(operation.results):
        gap = torch.zeros_like(result, dtype=torch.float64)
        found = torch.zeros_like(result, dtype=torch.uint8)
        own = escapes_of(result)
        for other in (trial[position] for trial in trials):
            gap = torch.maximum(gap, _finite_distance(other, result))
            found |= escapes_of(other) & ~own
        if is_map and result.is_floating_point():
            found |= (_loosely(operation) & ((found | own).bool() | is_greater(gap, 0))).byte() * ANY_ESCAPE
            if operation.context.depth:
                # Another formula for the same call need not absorb an infinity where this one does.
                for escapes in operation.escapes.values():
                    found |= escapes.bool().byte() * ANY_ESCAPE
        # The operand that wins in an escape's place has a bound of its own.
        bounds[position] = plus(bounds[position], gap * 2 if operation.op in _CHOOSES else gap)
        operation.escape(position, found)


def _finite_distance(other: Tensor, result: Tensor) -> Tensor:
    """As `distance`, but 0 where `other` is not finite, which makes it much quicker."""
    if not result.is_floating_point():
        return distance(other, result)
    return torch.where(is_finite(other), (other - result).abs_().nan_to_num_(OPEN, OPEN), 0.0)


def _loosely(operation: Operation) -> Tensor:
    """Where an escape meets an operand that may be zero, or of either sign."""
    found = torch.zeros_like(operation.results[0], dtype=torch.bool)
    for key, bound in operation.bounds.items():
        value = operation.operands[key]
        for escapes in (escapes for other, escapes in operation.escapes.items() if other != key):
            unsure = is_greater(bound, 0) & ((bound >= value.abs()) | ~is_finite(value)) & is_finite(bound)
            found |= unsure & escapes.bool()
    return found
