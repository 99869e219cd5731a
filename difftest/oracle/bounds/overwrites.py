"""Bounds for writes through indices, where two different values may be meant for one place."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from difftest.aten.tables import Arguments, Table
from difftest.inputs.domains import is_inexact
from difftest.oracle.bounds import elementwise, sums
from difftest.oracle.bounds.operation import Alternatives, Operation, Rule
from difftest.oracle.exemptions import TWO_WRITES
from difftest.oracle.ledger import plus
from difftest.oracle.scans import any_of

RULES: Table[Rule] = Table()
_MOST_CHOICES = 8


@dataclass(frozen=True)
class _Write:
    source: str
    """The argument that has the values."""
    read: Callable[[Arguments, Tensor], Tensor]
    """Reads a tensor of the result's shape at the call's indices."""
    fitted: Callable[[Tensor, torch.Size], Tensor]
    """The values that are written, in the shape of that."""

    def __call__(self, operation: Operation) -> Sequence[Tensor | None]:
        if getattr(operation.arguments, "accumulate", False):
            is_whole = not operation.bounds and not is_inexact(operation.results[0].dtype)
            return [None] if is_whole else sums.accumulated(operation)
        (bound,) = elementwise.moved(operation)
        return [plus(bound, self._contested(operation))]

    def _contested(self, operation: Operation) -> Tensor | None:
        """Admit each value that is meant for a place. Returns what their own bounds add."""
        a, (result,), known = operation.arguments, operation.results, operation.bounds.get((self.source, 0))
        source = getattr(a, self.source)
        if source.numel() < 2 or (known is None and not any_of(source != source[(0,) * source.dim()])):
            return None
        read = self.read(a, torch.arange(result.numel(), device=result.device).view(result.shape))
        places = read.flatten()
        most = int(places.bincount().max()) if len(places) else 0
        if most < 2:
            return None

        def written(values: Tensor) -> Tensor:
            return self.fitted(values, read.shape).flatten()

        def extreme(start: Tensor, values: Tensor, among: Tensor | slice, which: str) -> Tensor:
            found = start.flatten().scatter_reduce(0, places[among], values[among], which, include_self=False)
            return found.view(result.shape)

        values = written(source.to(result))
        if most <= _MOST_CHOICES:
            ordered, order = places.sort()
            turn = torch.arange(len(places), device=result.device) - torch.searchsorted(ordered, ordered)
            others = [result.put(ordered[turn == n], values[order[turn == n]]) for n in range(most)]
        elif result.is_complex():
            is_contested = places.bincount(minlength=result.numel()).view(result.shape) > 1
            return operation.ledger.opened(TWO_WRITES, None, is_contested)
        else:
            kinds = (values.isfinite(), values == math.inf, values == -math.inf, values.isnan())
            others = [extreme(result, values, kind, end) for kind in kinds if any_of(kind) for end in ("amin", "amax")]
        operation.alternatives.append(Alternatives(TWO_WRITES, 0, others, is_complete=most <= _MOST_CHOICES))
        if known is None:
            return None
        return extreme(torch.zeros_like(result, dtype=known.dtype), written(known), slice(None), "amax")


def _corner(values: Tensor, shape: torch.Size) -> Tensor:
    return torch.atleast_1d(values)[tuple(slice(size) for size in shape or (1,))]


def _broadcast(values: Tensor, shape: torch.Size) -> Tensor:
    return values.reshape(values.shape[max(values.dim() - len(shape), 0) :]).expand(shape)


RULES("scatter.src")(_Write("src", lambda a, places: places.gather(a.dim, a.index), _corner))
RULES("index_copy")(_Write("source", lambda a, places: places.index_select(a.dim, a.index), torch.reshape))
RULES("index_put _unsafe_index_put")(
    _Write("values", lambda a, places: torch.ops.aten.index(places, a.indices), _broadcast)
)
