"""Bounds for writes through indices, where two different values may be meant for one place."""

from collections.abc import Sequence

import torch
from torch import Tensor

from difftest.aten.tables import Table, base_name
from difftest.inputs.domains import is_inexact
from difftest.oracle.bounds import elementwise, sums
from difftest.oracle.bounds.operation import Operation, Rule
from difftest.oracle.ledger import OPEN, plus
from difftest.oracle.scans import any_of

RULES: Table[Rule] = Table()


@RULES("index_put _unsafe_index_put index_copy scatter.src")
def _written(operation: Operation) -> Sequence[Tensor | None]:
    if getattr(operation.arguments, "accumulate", False):
        is_whole = not operation.bounds and not is_inexact(operation.results[0].dtype)
        return [None] if is_whole else sums.accumulated(operation)
    (bound,) = elementwise.moved(operation)
    return [plus(bound, _contested(operation))]


def _contested(operation: Operation) -> Tensor | None:
    a, name = operation.arguments, base_name(operation.op)
    source = a.src if name == "scatter" else a.source if name == "index_copy" else a.values
    if source.numel() < 2 or not any_of(source != source[(0,) * source.dim()]):
        return None
    writes, ones = (torch.zeros_like(a.self, dtype=torch.int32), torch.ones_like(source, dtype=torch.int32))
    if name == "scatter":
        writes.scatter_add_(a.dim, a.index, ones)
    elif name == "index_copy":
        writes.index_add_(a.dim, a.index, ones)
    else:
        torch.ops.aten.index_put_(writes, a.indices, ones, True)
    return torch.where(writes > 1, OPEN, 0.0).double() if any_of(writes > 1) else None
