"""Running a session on NumPy arrays, without I/O binding. Reproducers that involve bf16 quote these functions."""

import ctypes

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import torch


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy(force=True).copy().view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True).copy()


def to_torch(array: np.ndarray) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.copy().view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def run_with_bf16(session: ort.InferenceSession, feed: dict) -> list:
    """`session.run` can neither take nor return bfloat16."""
    values = {
        name: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, onnx.TensorProto.BFLOAT16)
        if array.dtype == ml_dtypes.bfloat16
        else ort.OrtValue.ortvalue_from_numpy(array)
        for name, array in feed.items()
    }
    results = []
    for value in session.run_with_ort_values(None, values):
        array = np.empty(value.shape(), onnx.helper.tensor_dtype_to_np_dtype(value.element_type()))
        if array.size:
            ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
        results.append(array)
    return results
