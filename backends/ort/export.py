"""From an FX graph to an ONNX model, by `torch.onnx.export`."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx
import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.export import ExportedProgram

from .caches import exporter_knows, reused_tables
from .errors import ExportError, blamed_on

# Pinned, because onnx's own defaults run ahead of what ONNX Runtime loads.
OPSET = 20
IR_VERSION = 10

_LONGEST_CONSTANT = 1024  # bytes


@dataclass(frozen=True)
class Exported:
    model: onnx.ModelProto
    """Its inputs are `input0`, `input1` and so on, one for each of the program's."""
    complex_outputs: tuple[bool, ...]
    """Which outputs are complex. The exporter gives those a last dimension of two reals."""

    def text(self) -> str:
        """The model in ONNX's text syntax, without the contents of long constants."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for constant in model.graph.initializer:
            if len(constant.raw_data) > _LONGEST_CONSTANT:
                constant.ClearField("raw_data")
        return onnx.printer.to_text(model)


def input_name(position: int) -> str:
    return f"input{position}"


def can_export(op: OpOverload) -> bool:
    with quiet():
        return exporter_knows(op, OPSET)


def export(module: fx.GraphModule, inputs: Sequence[Tensor], *, optimize: bool = True) -> Exported:
    return export_traced(module, inputs, optimize=optimize)[0]


def export_traced(
    module: fx.GraphModule, inputs: Sequence[Tensor], *, optimize: bool
) -> tuple[Exported, ExportedProgram]:
    """The model, and the ATen graph that it is a translation of.

    The inputs are graph inputs, and the module's buffers become initializers.
    """
    with quiet(), reused_tables(), blamed_on("torch.onnx.export", ExportError):
        result = torch.onnx.export(
            module.eval(),
            tuple(inputs),
            input_names=[input_name(position) for position in range(len(inputs))],
            opset_version=OPSET,
            dynamo=True,
            optimize=optimize,
            verbose=False,
        )
        assert result is not None
        model = result.model_proto
    model.ir_version = IR_VERSION
    traced = result.exported_program
    assert traced is not None
    values = {node.name: node.meta.get("val") for node in traced.graph.nodes}
    outputs = [values.get(name) if isinstance(name, str) else None for name in traced.graph_signature.user_outputs]
    return Exported(model, tuple(isinstance(value, Tensor) and value.is_complex() for value in outputs)), traced


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The exporter warns, logs, and prints partial graphs. What matters is in the exception that it raises."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
