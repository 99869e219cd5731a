"""What an adapter may add for whole models. One that adds nothing gets them as programs, through `torch.export`."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, fx

from difftest.backend.triage import Fact, Script
from difftest.program import Mode
from difftest.results import Result
from difftest.results.blame import Blame

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep


@dataclass
class Model:
    """A user's module, on the device and in its mode."""

    module: torch.nn.Module
    mode: Mode
    make_calls: Callable[[], list[Arguments]]
    """New arguments for each of the calls that will be made."""
    construct: Callable[[Callable[..., torch.nn.Module]], torch.nn.Module]
    """Builds another class as the module was built, with the same arguments and seed."""


@dataclass
class CompiledModel:
    call: Callable[..., Any]
    """It takes and returns what the module does. Autograd makes the backward pass from its outputs."""
    state: Callable[[], Mapping[str, Tensor]] | None
    """The parameters and buffers that it uses, by the module's names. None if they cannot be seen."""
    keeps_aliasing: bool = True
    """Whether its outputs share memory as eager's do. If so, that is checked."""
    code: str = ""
    notes: list[str] = field(default_factory=list)
    conditions: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Each call is made in these, with its backward pass."""
    count_graphs: Callable[[], tuple[int, int]] | None = None
    """The graphs and the graph breaks so far. It raises `Unsupported` if nothing was compiled."""


def state_of(module: torch.nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, but for those of lazy modules that have no values yet."""
    state = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor for name, tensor in state if not torch.nn.parameter.is_lazy(tensor)}


@runtime_checkable
class CompilesModels(Protocol):
    def compile_model(self, model: Model) -> CompiledModel:
        """As its users would. Compiling may wait for the calls, and raises as `compile` does."""


class ModelLab(Protocol):
    """As a `Lab`, for a model that is wrong. Each experiment gets a new one, and makes all of its calls."""

    result: Result

    def fails(self, name: str, build: Callable[[Model], CompiledModel]) -> bool | None: ...

    def run(self, build: Callable[[Model], CompiledModel]) -> None:
        """Make the calls, and judge nothing."""

    def recall(self, name: str, find: Callable[[], Fact]) -> Fact | None: ...


@runtime_checkable
class TriagesModels(Protocol):
    def blame_model(self, lab: ModelLab) -> Blame: ...

    def model_script(self, blame: Blame) -> Script:
        """Its body defines `compile_model(model)`. That may call `make_calls()` and `construct(cls)`."""


@dataclass(frozen=True)
class Place:
    """Where in a model something is computed."""

    module: str | None = None
    """As in `named_modules`."""
    source: str | None = None
    """`FILE:LINE`."""
    backward: bool = False


def source_of(frames: Iterable[tuple[str, int | str]]) -> str | None:
    """Of files and lines from the innermost outward, the first that is not torch's own, or else the first."""
    frames = [(file, line) for file, line in frames if not file.startswith("<")]
    chosen = next((frame for frame in frames if not frame[0].startswith(_TORCH)), frames[0] if frames else None)
    return chosen and f"{chosen[0]}:{chosen[1]}"


def place_of(node: fx.Node, name: Callable[[str | None], str | None], backward: bool = False) -> Place:
    """`name` gives the module's name for the path that the tracer noted, or for none."""
    known = (
        each.meta
        for each in (node, *node.users, *node.all_input_nodes)
        if each.op.startswith("call") and (each.meta.get("stack_trace") or each.meta.get("nn_module_stack"))
    )
    meta = next(known, node.meta)
    modules = list((meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}).values())
    source = source_of(reversed(_FRAME.findall(meta.get("stack_trace") or "")))
    return Place(name(modules[-1][0] if modules else None), source, backward)


@dataclass(frozen=True)
class Step:
    """Some results of a compiled model, and what they should be, given what was read to make them."""

    function: Callable[..., Sequence[Tensor]]
    """It makes them from `inputs` with torch's operators, and writes to none of those."""
    inputs: Sequence[Any]
    outputs: Sequence[Tensor]
    names: Sequence[str]
    """For each output."""


@dataclass(frozen=True)
class WrongKernel:
    name: str
    code: str
    result: Result
    place: Place
    blame: Blame


@dataclass(frozen=True)
class Graph:
    """One call of a graph. Each of its functions takes the inputs, and calls only operators that torch dispatches."""

    inputs: Sequence[Any]
    trains: bool
    """Whether autograd records it."""
    text: Callable[[], str]
    traced: Callable[..., Sequence[Any]]
    """As the compiler got it."""
    final: Callable[..., Sequence[Any]]
    """As the compiler's passes left it."""
    stages: Sequence[tuple[Blame, Callable[..., Sequence[Any]]]]
    """What the stages before those passes make of it, in order. Each is to blame if it is the first to be wrong."""
    passes: Blame | None
    """Who is to blame if all of `stages` are right, should that be known."""
    place: Callable[[], Place]
    """Where `traced` is, while it runs."""
    final_place: Callable[[], Place]
    """The same for `final` and its backward pass. It has no module where a pass has noted none."""
    conditions: Callable[[], AbstractContextManager[Any]]
    """Grad mode and autocast, as the call had them."""
    comparing: Callable[[], AbstractContextManager[Any]]
    """The functions, and their backward passes, are called in this."""
    constants: Callable[[], Iterable[Tensor]]
    """The tensors that `final` holds, which the compiler may have worked out ahead and rounded."""
    has_backward: Callable[[], bool]
    """Whether its backward pass has been compiled by now."""
    is_complete: Callable[[], bool]
    """Whether the call needs no backward pass, or has had it."""


class Auditor(Protocol):
    """difftest's side of looking inside a compiled model."""

    runs_traced: bool
    """If so, run each graph as it was traced, in place of the compiled one, and report nothing."""

    def working(self) -> AbstractContextManager[None]:
        """For all work that the model would not do by itself. An exception ends only the block."""

    def judge(self, step: Step, place: Place | None = None) -> Result:
        """`skipped` if it cannot be judged. With a place, the error joins the model's profile."""

    def kernels_ran(self, judged: int, unjudged: int) -> None: ...

    def kernel_is_wrong(self, describe: Callable[[], WrongKernel]) -> None:
        """Only the first is asked to describe itself."""

    def graph_will_run(self, graph: Graph) -> None: ...


@runtime_checkable
class Audits(Protocol):
    def auditing(self, auditor_for: Callable[[int, Place], Auditor | None]) -> AbstractContextManager[None]:
        """Look inside whatever is compiled in this block. The kernels must stay as they are.

        Before each call of a graph, ask for its auditor by the graph's number and by the name and line of its
        function. None lets it run unseen.
        """
