"""The calls into OpenVINO. Reproducers quote this file."""

# ruff: noqa: E402
import sys
from typing import Any

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing OpenVINO reports home

import ml_dtypes
import numpy as np
import openvino as ov
import torch
from openvino.frontend.pytorch.fx_decoder import TorchFXPythonDecoder

NARROW = {"bfloat16": ov.Type.bf16, "float8_e4m3fn": ov.Type.f8e4m3, "float8_e5m2": ov.Type.f8e5m2}


def decompositions() -> dict[Any, Any]:
    """It is a compiler for inference, and knows no backward operators."""
    return {op: rule for op, rule in torch.export.default_decompositions().items() if "backward" in op.name()}


def convert(exported: torch.export.ExportedProgram) -> tuple[ov.Model, list[int]]:
    """And the positions of its inputs: the importer drops those that are not read."""
    if any(getattr(node.meta.get("val"), "dtype", None) == torch.float64 for node in exported.graph.nodes):
        capabilities = ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if "FP64" not in capabilities:  # it would compute in f32, and not say so
            raise NotImplementedError(f"the CPU plugin has no FP64 among its capabilities: {', '.join(capabilities)}")
    model = ov.convert_model(TorchFXPythonDecoder.from_exported_program(exported, dynamic_shapes=False))
    names = exported.graph_signature.user_inputs
    return model, [names.index(parameter.get_friendly_name()) for parameter in model.get_parameters()]


def to_tensor(array: np.ndarray) -> ov.Tensor:
    if array.dtype.name in NARROW:
        return ov.Tensor(array.view(f"u{array.itemsize}"), ov.Shape(array.shape), NARROW[array.dtype.name])
    return ov.Tensor(array)


def to_array(tensor: ov.Tensor) -> np.ndarray:
    narrow = [getattr(ml_dtypes, name) for name, kind in NARROW.items() if kind == tensor.element_type]
    return np.array(tensor.data).view(*narrow)


class Compiled:
    def __init__(self, converted: tuple[ov.Model, list[int]], threads: int, options: dict[str, str]) -> None:
        model, self.positions = converted
        # Without the hint, it computes f32 in bf16 on a CPU that has that.
        settings = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        self.model = ov.Core().compile_model(model, "CPU", settings | options)
        self.request = self.model.create_infer_request()

    def load(self, arrays: list[np.ndarray]) -> list[ov.Tensor]:
        return [to_tensor(arrays[n]) for n in self.positions]

    def run(self, tensors: list[ov.Tensor]) -> list[ov.Tensor]:
        self.request.infer(tensors, share_outputs=True)
        return list(self.request.output_tensors)

    def fetch(self, tensors: list[ov.Tensor]) -> list[np.ndarray]:
        return list(map(to_array, tensors))
