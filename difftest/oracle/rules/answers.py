"""An expectation that knows more about the right answers than a value and a bound can say."""

from dataclasses import dataclass, field

from torch import Tensor

from difftest.oracle.expected import Expected


@dataclass
class Answers(Expected):
    """Its fields only narrow what `bound` admits, so to ignore them is safe."""

    escapes: Tensor | None = None
    radius: Tensor | None = None
    """An element with escapes is open by `bound`, but must be one of them or within this of the value."""
    choices: list[Expected] = field(default_factory=list)
    """If there are any, each element must fit one of them, or be one of its escapes."""
    signed: bool = False
    """Whether a zero must have the value's sign."""
