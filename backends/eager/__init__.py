"""PyTorch eager: the baseline."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from difftest.aten import resolve
from difftest.backend import Declined, Executable, Program, Target, Unavailable, Unsupported, to_graph
from difftest.backend.failures import poisons_device, summary
from difftest.backend.investigation import Blame, Lab, Script

from ..common.blame import operators
from ..common.script import torch_script
from ..common.versions import torch_versions

_LACKS = re.compile(r"not implemented for|[Uu]nsupported dtype|Could not run 'aten::")


class Eager:
    keeps_layout = True
    has_sparse = True
    variants: frozenset[str] = frozenset()

    def __init__(self, target: Target) -> None:
        if target.options or target.argument is not None:
            raise Unavailable("eager takes no options and no argument")
        self._target = target

    def versions(self) -> Mapping[str, str]:
        return torch_versions()

    def compile(self, program: Program, inputs: Sequence[Tensor]) -> Executable:
        forward = to_graph(program, self._target.device).forward

        def run(tensors: Sequence[Tensor]) -> Any:
            try:
                return forward(*tensors)
            except Exception as error:
                if poisons_device(error) or "INTERNAL ASSERT" in str(error):
                    raise
                if _LACKS.search(str(error)):
                    raise Unsupported(summary(error)) from None
                # Eager defines what a valid program is.
                raise Declined(f"no valid input: eager rejects the program: {summary(error)}") from None

        is_view = all(resolve(call.op).is_view or call.op == "aten._unsafe_view.default" for call in program.calls)
        return Executable(run, executed_as="view" if is_view else "library")

    def blame(self, lab: Lab) -> Blame:
        return Blame("eager", f"eager's own kernels, in {operators(lab.program)}", "pytorch")

    def script(self, program: Program, inputs: Sequence[Tensor], blame: Blame) -> Script:
        return torch_script(program, self._target, "f")
