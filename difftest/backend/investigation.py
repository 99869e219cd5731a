"""What an adapter may add for triage. Without these methods, the blame is `unknown` and there is no reproducer.

`blame(lab) -> Blame` makes the experiments that name a stage. `script(program, inputs, blame) -> Script` gives the
heart of a standalone reproducer, even for a program that the backend raises or crashes on, or raises `Declined`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from difftest.backend.protocol import Executable
from difftest.program import Program

if TYPE_CHECKING:
    from torch import Tensor

Fact = TypeVar("Fact")
Project = Literal["pytorch", "pytorch-compile", "pytorch-onnx", "jax", "onnxruntime", "difftest", "other"]


@dataclass(frozen=True)
class Blame:
    stage: str = "unknown"
    detail: str = "the experiments do not decide"
    """One line that names the pass, operator or kernel."""
    project: Project = "other"
    """Whose bug it is, which decides the form of the draft report."""
    culprit: str | None = None
    """Names a piece of code so narrow that two failures in it with one symptom are one bug, whatever their programs."""


@dataclass(frozen=True)
class Script:
    """The backend's part of `repro.py`. Triage adds the inputs, the comparison and the exit status."""

    imports: Sequence[str]
    """Lines that go first. They may configure a library before or after importing it."""
    body: str
    """Defines `run(inputs)`, which takes a list, returns the outputs, and leaves the inputs' final contents in it."""
    arrays: Literal["torch", "numpy"] = "torch"
    """Torch's tensors come with their exact strides, on the device. NumPy's arrays are dense."""
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    """What goes beside the script for the reader, by file name. The script needs none of it."""


class Lab(Protocol):
    """One failure, and the means to try it again under other conditions.

    An experiment may kill the process. `blame` is then called again in a new one, and gets the answers so far without
    their work being done. So give each experiment a name of its own, and let the same answers lead to the same calls.
    """

    program: Program
    verdict: str
    """`mismatch`, `error`, `crash` or `timeout`."""
    reason: str

    def inputs(self) -> "list[Tensor]":
        """A new copy of the inputs, on the device."""

    def fails(self, name: str, build: Callable[[], Executable], *, keeps_layout: bool | None = None) -> bool | None:
        """Build and run a variant: True if it fails in the same way, False if it is right, and None if neither.

        The name goes into the report's table of experiments. `keeps_layout` defaults to the adapter's.
        """

    def recall(self, name: str, find: Callable[[], Fact]) -> Fact | None:
        """A picklable fact that later processes need too. None if finding it kills the process."""


@dataclass
class Notebook:
    """What a lab has learnt. It is kept in a file, to outlive the process."""

    experiments: dict[str, tuple[bool | None, str]] = field(default_factory=dict)
    """By name: the answer, and the verdict with its reason."""
    facts: dict[str, Any] = field(default_factory=dict)
