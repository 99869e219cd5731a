"""What the experiments on one failure share: its module, its models, and ways to put a variant to the lab."""

import copy
from collections.abc import Callable, Container, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, fx
from torch._ops import OpOverload
from torch.export import ExportedProgram

from difftest.backend import Executable, Lab, in_eager, to_graph, turning_point

from .arrays import to_numpy, to_torch
from .binding import deliver, with_complex
from .constants import hold_constants
from .evaluate import Engine, Values
from .export import Exported, export_traced, input_name
from .mutation import expose_writes
from .rewrite import rewrite
from .rules import RULES
from .session import Settings


class Trial:
    def __init__(self, lab: Lab, settings: Settings) -> None:
        self.lab, self.settings = lab, settings
        self.written = expose_writes(self.plain(), lab.inputs())

    def plain(self) -> fx.GraphModule:
        return to_graph(self.lab.program, self.settings.device)

    def module(self, rewritten: Container[OpOverload] = RULES) -> fx.GraphModule:
        """What the exporter is given."""
        module, inputs = self.plain(), self.lab.inputs()
        expose_writes(module, inputs)
        rewrite(module, inputs, rewritten)
        hold_constants(module, self.lab.program, inputs)
        return module

    @cached_property
    def unoptimized(self) -> tuple[Exported, ExportedProgram]:
        return export_traced(self.module(), self.lab.inputs(), optimize=False)

    @cached_property
    def eager_is_sound(self) -> bool:
        """If eager fails too, then a variant that fails in eager shows nothing."""
        return not self.lab.fails("eager", lambda: in_eager(self.lab.program, str(self.settings.device)))

    def feed(self) -> Values:
        return _feed(self.lab.inputs())

    def fails_in_torch(self, name: str, build: Callable[[], Callable[..., Sequence[Any]]]) -> bool | None:
        """For a function with the module's outputs. As with a model, only those outputs can change the inputs."""

        def executable() -> Executable:
            function = build()
            return Executable(
                load=lambda inputs: copy.deepcopy(list(inputs)),
                run=lambda inputs: function(*inputs),
                fetch=lambda results, inputs: deliver(results, self.written, inputs),
            )

        return self.lab.fails(name, executable)

    def fails_on(self, name: str, engine: Engine, exported: Exported) -> bool | None:
        def fetch(arrays: Sequence[Any], inputs: Sequence[Tensor]) -> list[Tensor]:
            results = [to_torch(array).to(self.settings.device) for array in arrays]
            return deliver(with_complex(results, exported.complex_outputs), self.written, inputs)

        return self.lab.fails(name, lambda: Executable(lambda feed: engine(exported.model, feed), _feed, fetch))


def _feed(inputs: Sequence[Tensor]) -> Values:
    return {input_name(position): to_numpy(tensor) for position, tensor in enumerate(inputs)}


def first_remedy(count: int, fails: Callable[[int], bool | None]) -> int | None:
    """The first of `count` ever stronger remedies that works, given that the failure is there with none."""
    if not count or fails(count - 1) is not False:
        return None
    return turning_point(count, lambda steps: fails(steps - 1) is False).start
