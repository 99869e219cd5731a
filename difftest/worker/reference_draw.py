"""One draw of a case, as eager's worker hands it to the others."""

from dataclasses import dataclass

from torch import Tensor

from difftest.inputs import Draw
from difftest.oracle.expected import Observation, Reference


@dataclass
class ReferenceCall:
    number: int
    """Which of the program's calls it is, from 0."""
    tensors: list[Tensor]
    """The inputs, then any cotangents. Nothing writes to them."""
    reference: Reference
    eager: Observation | None
    eager_ulp: float | None = None
    """Eager's largest error, once it has been judged a match."""


@dataclass
class ReferenceDraw:
    which: Draw
    calls: list[ReferenceCall]
    """In order, with those at other sizes last."""
