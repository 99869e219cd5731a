"""What an adapter may add for triage. Without these, the blame is `unknown` and there is no reproducer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar, runtime_checkable

from difftest.backend.protocol import Executable
from difftest.program import Program
from difftest.results import Result, Verdict
from difftest.results.blame import Blame

Fact = TypeVar("Fact")


@dataclass(frozen=True)
class Script:
    """The backend's part of `repro.py`. Triage adds the inputs, the comparison and the exit status."""

    imports: Sequence[str]
    """Lines that go first. They may configure a library before or after importing it."""
    body: str
    """Defines `run(inputs)`: from the list of one call's arguments to its results. It leaves the final inputs there."""
    arrays: Literal["torch", "numpy"] = "torch"
    """Torch's tensors come with their exact strides, on the device. NumPy's arrays are dense."""
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    """What goes beside the script for the reader, by file name. The script needs none of it."""
    eager: str | None = None
    """An expression for a function like `run` that uses eager, whose result the script then prints too."""
    device: str | None = None
    """Where the inputs go, if not to the run's device: that which was simulated."""
    subject: str = ""
    """The start of `body`, if that only defines the program. The inputs then follow it, so that the bug comes first."""
    threads: Sequence[str] = ()
    """The lines of `imports` and `body` that set the number of threads. A failure that needs none goes without them."""


class Lab(Protocol):
    """One failure, and the means to try it again under other conditions.

    An experiment may kill the process. `blame` is then called again in a new one, and gets the answers so far without
    their work being done. So give each experiment a name of its own, and let the same answers lead to the same calls.
    """

    program: Program
    verdict: Verdict
    """`mismatch`, `error`, `crash` or `timeout`."""
    result: Result

    def inputs(self) -> list[Any]:
        """A new copy of the first call's arguments, on the device."""

    def calls(self) -> list[list[Any]]:
        """The same for every call."""

    def fails(self, name: str, build: Callable[[], Executable], *, keeps_layout: bool | None = None) -> bool | None:
        """Build and run a variant: True if it fails in the same way, False if it is right, and None if neither.

        The name goes into the report's table of experiments. `keeps_layout` defaults to the adapter's.
        """

    def recall(self, name: str, find: Callable[[], Fact]) -> Fact | None:
        """A picklable fact that later processes need too. None if finding it kills the process."""


@runtime_checkable
class Blames(Protocol):
    def blame(self, lab: Lab) -> Blame:
        """Make the experiments that name a stage."""


@runtime_checkable
class Reproduces(Protocol):
    def script(self, program: Program, inputs: Sequence[Any], blame: Blame) -> Script:
        """The heart of a standalone reproducer, even for a program that the backend raises or crashes on.

        `inputs` are the first call's arguments. Raise `Declined` if there can be none.
        """
