"""What is timed of a whole model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from difftest.backend.models import Arguments, CompiledModel, Model
from difftest.backend.protocol import Executable
from difftest.models import calling
from difftest.models.calling import Item
from difftest.models.exporting import ExportedModel


def timed(
    compiled: CompiledModel, model: Model, first: Arguments, exported: ExportedModel | None
) -> tuple[Executable, Callable[[], Sequence[Any]], bool]:
    """What is timed, its arguments, and whether it needs new ones for each call."""

    def run(arguments: Any) -> Any:
        for parameter in parameters:
            parameter.grad = None
        return calling.step(compiled.call, arguments, model.mode, cotangents)

    def versions() -> list[tuple[Item, int]]:
        return [(item, t._version) for item, t in calling.held(replace(compiled, state=None), 0, first).items()]

    cotangents: dict[Any, Tensor] = {}
    parameters, before = list((compiled.state() if compiled.state else {}).values()), versions()
    run(first)
    if exported is not None:
        export, tensors = exported.calls.pop()
        return export.executable, lambda: tensors, False
    return Executable(run), lambda: model.make_calls()[0], versions() != before
