"""Running a session on NumPy arrays, without I/O binding. Reproducers quote these for the dtypes that NumPy lacks."""

import ctypes

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import torch

BEYOND_NUMPY = {
    torch.bfloat16: onnx.TensorProto.BFLOAT16,
    torch.float8_e4m3fn: onnx.TensorProto.FLOAT8E4M3FN,
    torch.float8_e5m2: onnx.TensorProto.FLOAT8E5M2,
}


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    if dtype := getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None):
        return tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy(force=True).copy().view(dtype)
    return tensor.numpy(force=True).copy()


def to_torch(array: np.ndarray) -> torch.Tensor:
    if hasattr(ml_dtypes, array.dtype.name):
        return torch.from_numpy(array.copy().view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array.copy())


def run_in_any_dtype(session: ort.InferenceSession, feed: dict) -> list:
    """`session.run` can neither take nor return bfloat16 and 8-bit floats."""
    values = {
        name: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, onnx.helper.np_dtype_to_tensor_dtype(array.dtype))
        if hasattr(ml_dtypes, array.dtype.name)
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
