"""PyTorch eager: the baseline."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from difftest.backend import (
    Blame,
    CompiledModel,
    Declined,
    Executable,
    Feature,
    Lab,
    Model,
    Program,
    Script,
    Target,
    Unavailable,
    Unsupported,
    in_eager,
    is_view,
    poisons_device,
    state_of,
    summary,
)

from ..common.blame import operators
from ..common.script import torch_script
from ..common.versions import torch_versions

_LACKS = re.compile(r"not implemented for|[Uu]nsupported dtype|Could not run 'aten::")


class Eager:
    keeps_layout = True
    has_sparse = True
    variants: frozenset[str] = frozenset()
    features: frozenset[Feature] = frozenset({"train", "calls", "autocast"})

    def __init__(self, target: Target) -> None:
        if target.options or target.argument is not None:
            raise Unavailable("eager takes no options and no argument")
        self._target = target

    def versions(self) -> Mapping[str, str]:
        return torch_versions()

    def compile(self, program: Program, inputs: Sequence[Tensor]) -> Executable:
        plain = in_eager(program, self._target.device).run

        def run(tensors: Sequence[Tensor]) -> Any:
            try:
                return plain(tensors)
            except Exception as error:
                if poisons_device(error) or "INTERNAL ASSERT" in str(error):
                    raise
                if _LACKS.search(str(error)):
                    raise Unsupported(summary(error)) from None
                # Eager defines what a valid program is.
                raise Declined(f"no valid input: eager rejects the program: {summary(error)}") from None

        only_views = all(is_view(call.op) for call in program.calls)
        return Executable(run, executed_as="view" if only_views and program.mode == "eval" else "library")

    def compile_model(self, model: Model) -> CompiledModel:
        return CompiledModel(model.module, lambda: state_of(model.module))

    def blame(self, lab: Lab) -> Blame:
        return Blame("eager", f"eager's own kernels, in {operators(lab.program)}", "pytorch")

    def script(self, program: Program, inputs: Sequence[Tensor], blame: Blame) -> Script:
        return torch_script(program, self._target, "f")
