"""Experiments with torch.compile on a program or a model, and those that every torch adapter starts with."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, TypeVar

from torch import Tensor

from difftest.backend import Blame, Executable, Lab, ModelLab, Program, in_eager

from .dynamo import compiling, is_one_graph
from .models import Conditions, compiled_model

Fact = TypeVar("Fact")


def operators(program: Program) -> str:
    return ", ".join(dict.fromkeys(call.op for call in program.calls))


class Trials(Protocol):
    """One failure, to be compiled again with other settings of torch.compile."""

    uses_caches: ClassVar[bool]
    """Whether it was found with the caches of whole graphs on."""

    @property
    def is_one_graph(self) -> bool: ...

    def fails(self, name: str, under: Conditions = nullcontext, **settings: Any) -> bool | None: ...

    def run(self, **settings: Any) -> None:
        """Make the calls, and judge nothing."""

    def recall(self, name: str, find: Callable[[], Fact]) -> Fact | None: ...


@dataclass(frozen=True)
class ProgramTrials:
    lab: Lab
    device: str
    fetch: Callable[[Any, Sequence[Tensor]], Sequence[Tensor]] | None = None
    uses_caches: ClassVar[bool] = False

    @property
    def is_one_graph(self) -> bool:
        return is_one_graph(self.lab.program)

    def fails(self, name: str, under: Conditions = nullcontext, **settings: Any) -> bool | None:
        def build() -> Executable:
            with under(), compiling(self.lab.program, self.device, **settings) as compiled:
                compiled(self.lab.inputs())

            def run(tensors: Sequence[Tensor]) -> Any:
                with under():  # a failed guard would compile again
                    return compiled(tensors)

            return Executable(run, fetch=self.fetch) if self.fetch else Executable(run)

        return self.lab.fails(name, build)

    def run(self, **settings: Any) -> None:
        with compiling(self.lab.program, self.device, **settings) as run:
            for arguments in self.lab.calls():
                run(arguments)

    def recall(self, name: str, find: Callable[[], Fact]) -> Fact | None:
        return self.lab.recall(name, find)


@dataclass(frozen=True)
class ModelTrials:
    lab: ModelLab
    uses_caches: ClassVar[bool] = True
    is_one_graph = False

    def fails(self, name: str, under: Conditions = nullcontext, **settings: Any) -> bool | None:
        return self.lab.fails(name, functools.partial(compiled_model, under=under, **settings))

    def run(self, **settings: Any) -> None:
        self.lab.run(functools.partial(compiled_model, **settings))

    def recall(self, name: str, find: Callable[[], Fact]) -> Fact | None:
        return self.lab.recall(name, find)


def blame_eager(lab: Lab, device: str) -> Blame | None:
    if lab.fails("eager", lambda: in_eager(lab.program, device)):
        return Blame("eager", f"eager fails in the same way, in {operators(lab.program)}", "pytorch")
    return None


def fails_in_dynamo(trials: Trials, dynamic: bool | None) -> bool | None:
    return trials.fails('backend="eager"', backend="eager", dynamic=dynamic)


DYNAMO = Blame("dynamo", 'Dynamo or its fake tensors: eager is right, and backend="eager" fails', "pytorch-compile")


def only_with(blame: Blame, condition: str) -> Blame:
    return replace(blame, detail=f"{blame.detail}; only with {condition}")
