"""What an adapter provides. It only compiles and runs: copies, clocks, crashes and verdicts belong to the runner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

from difftest.program import Program
from difftest.results.hello import Feature

if TYPE_CHECKING:
    from torch import Tensor


class Unavailable(Exception):
    """The backend cannot run as asked: a missing library or device, or a bad option. Say how to fix it."""


class Absent(Unavailable):
    """It is not installed, or does not exist for the device. A run that did not name it goes on without it."""


class Unsupported(Exception):
    """The backend itself says that it lacks the op or dtype. Quote its words. The verdict is `unsupported`."""


class Declined(Exception):
    """The adapter cannot express the program, so the backend was never asked. The verdict is `skipped`."""


class Failed(Exception):
    """The backend failed, in a way that the adapter noticed or put in its own words. The verdict is `error`."""


class OutOfBounds(Failed):
    """The adapter saw generated code leave its buffers. The verdict is `mismatch`."""


@dataclass(frozen=True)
class Target:
    """How a backend was asked for: `NAME+VARIANT:ARGUMENT`, with its `--option NAME.KEY=VALUE` settings."""

    device: str = "cpu"
    threads: int = 2
    variants: frozenset[str] = frozenset()
    argument: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    is_guest: bool = False
    """It only audits, in a user's own process, and must change none of the settings there."""


def _as_given(inputs: "Sequence[Tensor]") -> Any:
    return inputs


def _as_returned(result: Any, inputs: "Sequence[Tensor]") -> Any:
    return result


@dataclass
class Executable:
    """A compiled program. The runner calls `fetch(run(load(inputs)), inputs)`, many times, and times only `run`."""

    run: Callable[[Any], Any]
    """Do the work. A runtime other than torch's also waits here until the work is done."""
    load: Callable[["Sequence[Tensor]"], Any] = _as_given
    """Turn the input tensors into what `run` takes."""
    fetch: Callable[[Any, "Sequence[Tensor]"], "Sequence[Tensor]"] = _as_returned
    """Turn `run`'s result into the output tensors, and copy what the program wrote back into the inputs."""
    code: str = ""
    """The generated code, as text."""
    executed_as: Literal["generated", "library", "view"] | None = None
    notes: Sequence[str] = ()
    """How what runs differs from the program as given. Each note joins the result's `ran_as`."""
    cpu_nodes: Sequence[str] = ()
    """The operators that it runs on the CPU, although it was asked for a GPU. Its times then count in no mean."""


class Backend(Protocol):
    """An adapter. Its class is an entry point in the group `difftest.backends`, and lives in a process of its own."""

    keeps_layout: bool
    """Whether outputs have eager's strides and share storage as eager's do. If so, both are checked."""
    has_sparse: bool
    """Whether it takes sparse tensors. If not, it is given the dense equivalent of a sparse program."""
    variants: frozenset[str]
    """The `+VARIANT` names that it knows."""

    def __init__(self, target: Target) -> None:
        """Raise `Unavailable` unless the backend will really run on `target.device`."""

    def versions(self) -> Mapping[str, str]:
        """The version of each library that does the work."""

    def compile(self, program: Program, inputs: "Sequence[Tensor]") -> Executable:
        """Compile for inputs with these shapes, strides and dtypes; their values will change. They may be written to.

        Raise `Unsupported` or `Declined` where they apply. Any other exception is the backend's `error`.
        """


@runtime_checkable
class HasFeatures(Protocol):
    """An adapter that takes more than a program which is called once, in `eval` mode.

    A call's arguments are then the inputs, the program's numbers and, in `train` mode, a cotangent for each output. In
    `train` mode its results are the outputs, then a tensor or None for each of `program.gradients`.
    """

    features: frozenset[Feature]
    """`train`: it runs a backward pass. `own derivatives`: with formulas that are not torch's.
    `calls`: one `Executable` takes all of a program's calls. `dynamic`: give it further calls, at other sizes.
    `autocast`: it calls the forward pass under `program.autocast`.
    `simulated`: it pretends to be another device, and is never timed.
    """
