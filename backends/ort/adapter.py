"""The backend: rewrite, export, open a session, and bind tensors to it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import onnxscript
import torch
from torch import Tensor, fx

from difftest.backend import Blame, Executable, Lab, Pass, Program, Script, Target, flatten, to_graph

from ..common.examples import written_examples
from ..common.shortcuts import skip_unread_work
from ..common.watching import Watched
from .binding import Binder
from .blame import blame
from .constants import hold_constants
from .export import export
from .mutation import expose_writes
from .optimizers import all_optimizers, fired
from .rewrite import rewrite
from .script import script
from .session import configure, open_session, placed_elsewhere

# These ONNX operators only relabel data.
_VIEWS = frozenset({"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"})


def _numbers(module: fx.GraphModule) -> set[int]:
    """The outputs that are Python numbers in eager. A model can only return them as tensors."""
    reads = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default)
    outputs = flatten(module.graph.output_node().args)
    return {position for position, node in enumerate(outputs) if node.target in reads}


def _with_numbers(outputs: Sequence[Tensor], numbers: set[int]) -> list[Any]:
    """An output of another size stays a tensor, for the oracle to find wrong."""
    return [output.item() if n in numbers and output.numel() == 1 else output for n, output in enumerate(outputs)]


class OnnxRuntime(Watched):
    keeps_layout = False
    has_sparse = False
    variants = frozenset({"noopt"})

    def __init__(self, target: Target) -> None:
        self._settings = configure(target)
        skip_unread_work()

    def versions(self) -> Mapping[str, str]:
        return {library.__name__: str(library.__version__) for library in (onnxruntime, onnx, onnxscript, torch)}

    def passes(self) -> Collection[Pass]:
        return [Pass(name) for name in all_optimizers(self._settings)]

    def pattern_examples(self) -> Iterable[tuple[str, Program]]:
        """Its rewrites are C++ functions, with no table to read."""
        return written_examples(Path(__file__).with_name("fusions.prog"))

    def compile(self, program: Program, inputs: Sequence[Tensor]) -> Executable:
        device = self._settings.device
        module = to_graph(program, device)
        numbers = _numbers(module)
        written = expose_writes(module, inputs)
        notes = rewrite(module, inputs)
        hold_constants(module, program, inputs)
        exported = export(module, inputs, optimize=self._settings.optimize)
        if self.watch:
            self.watch.fired.update(fired(exported.model, self._settings))
        session = open_session(exported.model, self._settings)
        if on_cpu := placed_elsewhere(session, self._settings):
            notes.append(f"ONNX Runtime placed {', '.join(on_cpu)} on the CPU")
        binder = Binder(session, device, exported.complex_outputs, written)
        only_views = all(node.op_type in _VIEWS for node in exported.model.graph.node)
        return Executable(
            load=binder.load,
            run=binder.run,
            fetch=lambda bound, tensors: _with_numbers(binder.fetch(bound, tensors), numbers),
            code=exported.text(),
            # ONNX Runtime generates no code: every node is one of its prebuilt kernels.
            executed_as="view" if only_views else "library",
            notes=notes,
            cpu_nodes=on_cpu,
        )

    def blame(self, lab: Lab) -> Blame:
        return blame(lab, self._settings, lambda: self.compile(lab.program, lab.inputs()))

    def script(self, program: Program, inputs: Sequence[Tensor], blame: Blame) -> Script:
        return script(program, inputs, blame, self._settings)
