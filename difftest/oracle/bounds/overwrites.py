"""Bounds for writes through indices, where two different values may be meant for one place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from difftest.aten.tables import Arguments, Table
from difftest.inputs.domains import is_inexact
from difftest.oracle.bounds import elementwise, sums
from difftest.oracle.bounds.operation import Operation, Rule
from difftest.oracle.ledger import OPEN, plus
from difftest.oracle.scans import any_of

RULES: Table[Rule] = Table()


@dataclass(frozen=True)
class _Write:
    source: str
    """The argument that has the values."""
    add: Callable[[Arguments, Tensor, Tensor], Tensor]
    """Adds the second tensor into the first, at the call's indices."""

    def __call__(self, operation: Operation) -> Sequence[Tensor | None]:
        if getattr(operation.arguments, "accumulate", False):
            is_whole = not operation.bounds and not is_inexact(operation.results[0].dtype)
            return [None] if is_whole else sums.accumulated(operation)
        (bound,) = elementwise.moved(operation)
        return [plus(bound, self._contested(operation.arguments))]

    def _contested(self, a: Arguments) -> Tensor | None:
        source = getattr(a, self.source)
        if source.numel() < 2 or not any_of(source != source[(0,) * source.dim()]):
            return None
        writes = self.add(a, torch.zeros_like(a.self, dtype=torch.int32), torch.ones_like(source, dtype=torch.int32))
        return torch.where(writes > 1, OPEN, 0.0).double() if any_of(writes > 1) else None


RULES("scatter.src")(_Write("src", lambda a, total, ones: total.scatter_add_(a.dim, a.index, ones)))
RULES("index_copy")(_Write("source", lambda a, total, ones: total.index_add_(a.dim, a.index, ones)))
RULES("index_put _unsafe_index_put")(
    _Write("values", lambda a, total, ones: torch.ops.aten.index_put_(total, a.indices, ones, True))
)
