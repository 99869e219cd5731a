"""Operators on which ONNX's reference evaluator is more lenient than the specification.

There ONNX Runtime would be blamed for following the specification, when the exporter wrote the wrong model.
"""

from typing import Any

import ml_dtypes
import numpy as np
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_scatter_elements


class Clip(OpRun):
    """A missing bound is the largest finite number, and not infinity."""

    def _run(self, data: np.ndarray, low: Any = None, high: Any = None) -> tuple[np.ndarray]:
        limits = np.iinfo(data.dtype) if data.dtype.kind in "iu" else ml_dtypes.finfo(data.dtype)
        clipped = np.clip(data, limits.min if low is None else low, limits.max if high is None else high)
        return (clipped.astype(data.dtype),)


class ScatterElements(op_scatter_elements.ScatterElements):
    """The updates have the shape of the indices, and no larger one."""

    def _run(self, data: Any, indices: Any, updates: Any, axis: Any = None, reduction: Any = None) -> Any:
        if indices.shape != updates.shape:
            raise ValueError(f"the indices have the shape {indices.shape}, and the updates {updates.shape}")
        return super()._run(data, indices, updates, axis, reduction)


OPERATORS: list[type[OpRun]] = [Clip, ScatterElements]
