"""Dense copies between torch and JAX. Neither side is ever left holding the other's memory."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from .rules.registry import BEYOND_NUMPY, JAX_DTYPES


def _dense(tensor: Tensor) -> Tensor:
    # JAX has no complex32, so those values travel as complex64.
    dtype = torch.complex64 if tensor.dtype == torch.complex32 else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor.detach())


def to_numpy(tensor: Tensor) -> np.ndarray:
    dense = _dense(tensor).cpu()
    if (dtype := JAX_DTYPES[dense.dtype]) in BEYOND_NUMPY:
        return dense.view(torch.int16 if dense.itemsize == 2 else torch.int8).numpy().view(dtype)
    return dense.numpy()


def to_jax(tensor: Tensor, device: jax.Device) -> jax.Array:
    # JAX may alias what it is given, so it gets a copy that nothing else refers to.
    if tensor.device.type == "cpu" or tensor.numel() == 0:
        array = jax.device_put(to_numpy(tensor), device)
    else:
        # A vector has only one layout, whereas DLPack's strides for dimensions of size 1 could suggest another.
        array = jnp.from_dlpack(_dense(tensor).view(-1), device=device).reshape(tensor.shape)
    return array.block_until_ready()


def to_torch(array: jax.Array, dtype: torch.dtype, device: str) -> Tensor:
    result = torch.empty(array.shape, dtype=dtype, device=device)
    if array.size:
        result.copy_(torch.from_dlpack(array))
        if result.is_cuda:  # JAX may reuse the buffer as soon as it is released, and does not know torch's stream
            torch.cuda.synchronize(result.device)
    return result
