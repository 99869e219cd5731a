"""What a backend did, and what it should have done."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from difftest.oracle.arithmetic import Arithmetic
from difftest.program import Program
from difftest.results.records import Subject


@dataclass
class Observation:
    """One run of a backend."""

    outputs: list[Tensor]
    inputs: list[Tensor]
    """The inputs afterwards."""
    absent: frozenset[int] = frozenset()
    """The inputs, by position, whose gradient is None. The other gradients are the last outputs."""


@dataclass
class Positions:
    """The tensor holds indices into `source`, and several can be right."""

    source: Tensor
    bound: Tensor | None
    """Both with the indexed dimension last."""
    shape: tuple[int, ...]
    dim: int
    """The indices line up with the source once they are given this shape and this dimension is moved last."""
    distinct: bool
    ordered: bool


@dataclass
class Distribution:
    """The tensor is a random sample, and the reference's value is another one."""

    support: tuple[float, float] | None
    integral: bool


@dataclass
class Unordered:
    """The elements may come in any order along a dimension."""

    dim: int


@dataclass
class Statistics:
    """The tensor may also be f32."""


TensorRule = Positions | Distribution | Unordered | Statistics


@dataclass
class Expected:
    value: Tensor
    bound: Tensor | None
    """See `difftest.oracle.ledger`. None is 0 everywhere."""
    dtype: torch.dtype
    rule: TensorRule | None = None
    spread: float | None = None
    """Where the bound is measured, the root mean square of a right backend's errors."""


@dataclass(frozen=True)
class Power:
    """How much of a fault a reference could show."""

    constrained: float
    """The share of the elements at which a gross error would be seen."""
    loosest: Subject | None = None
    """A tensor that could be grossly wrong unseen, if there is one."""
    its_share: float = 1.0


@dataclass
class Reference:
    program: Program
    inputs: list[Tensor]
    """As drawn. Nothing writes to them."""
    outputs: list[Expected]
    written: dict[int, Expected] = field(default_factory=dict)
    """The final contents of the inputs that the program writes to, by position."""
    has_sums: bool = True
    gradients: tuple[int, ...] = ()
    """The inputs, by position, whose gradients are the last outputs."""
    absent: frozenset[int] = frozenset()
    """The inputs whose gradients were asked for, and are None."""

    exemptions: frozenset[str] = frozenset()
    """The ids of those that loosened it."""
    labels: tuple[str, ...] = ()
    """What to call each output, where its position would say nothing."""
    power: Power | None = field(default=None, init=False)
    looser: dict[tuple[Arithmetic, str], "Reference"] = field(default_factory=dict, init=False)
    """What has been worked out from it so far. A changed copy starts without."""

    @property
    def tensors(self) -> list[Expected]:
        return [*self.outputs, *self.written.values()]

    @property
    def is_measured(self) -> bool:
        return any(expected.spread is not None for expected in self.tensors)

    @property
    def forward(self) -> int:
        """How many outputs are not gradients."""
        return len(self.outputs) - len(self.gradients)

    def subject(self, output: int) -> Subject:
        if output < self.forward:
            return Subject(role="output", position=output)
        return Subject(role="gradient", position=self.gradients[output - self.forward])

    def position(self, subject: Subject) -> int:
        """The inverse of `subject`."""
        at = subject["position"]
        return at if subject["role"] == "output" else self.forward + self.gradients.index(at)

    def label(self, subject: Subject) -> str:
        if self.labels and subject["role"] != "input":
            return self.labels[self.position(subject)]
        if subject["role"] == "output":
            return f"output {subject['position']}"
        name = self.program.inputs[subject["position"]][0]
        return f"the input {name}" if subject["role"] == "input" else f"the gradient of {name}"
