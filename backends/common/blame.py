"""The experiments that every torch adapter starts with: eager alone, then Dynamo alone."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from difftest.backend import Blame, Executable, Lab, Program, in_eager

from .dynamo import compiling

Conditions = Callable[[], AbstractContextManager[Any]]


def operators(program: Program) -> str:
    return ", ".join(dict.fromkeys(call.op for call in program.calls))


def fails_compiled(lab: Lab, name: str, device: str, under: Conditions = nullcontext, **settings: Any) -> bool | None:
    """One experiment with torch.compile."""

    def build() -> Executable:
        with under(), compiling(lab.program, device, **settings) as compiled:
            compiled(lab.inputs())

        def run(tensors: Sequence[Tensor]) -> Any:
            with under():  # a failed guard would compile again
                return compiled(tensors)

        return Executable(run)

    return lab.fails(name, build)


def blame_eager(lab: Lab, device: str) -> Blame | None:
    if lab.fails("eager", lambda: in_eager(lab.program, device)):
        return Blame("eager", f"eager fails in the same way, in {operators(lab.program)}", "pytorch")
    return None


def fails_in_dynamo(lab: Lab, device: str, dynamic: bool | None) -> bool | None:
    return fails_compiled(lab, 'backend="eager"', device, backend="eager", dynamic=dynamic)


DYNAMO = Blame("dynamo", 'Dynamo or its fake tensors: eager is right, and backend="eager" fails', "pytorch-compile")


def only_with(blame: Blame, condition: str) -> Blame:
    return replace(blame, detail=f"{blame.detail}; only with {condition}")
