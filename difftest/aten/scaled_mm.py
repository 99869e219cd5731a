"""`_scaled_mm`, the matmul of 8-bit floats, in any dtype."""

from typing import Any

from torch import Tensor

# Where there are several scales along the sum, each covers this many elements.
_BLOCK = 128


def is_blockwise(given: dict[str, Any]) -> bool:
    """Whether the scales change along the sum. Otherwise there is one for each operand, or for each row and column."""
    return bool(given["scale_a"].dim() == 2 and given["scale_a"].shape[1] > 1)


def _scaled_by_block(factor: Tensor, scale: Tensor) -> Tensor:
    for dim, size in enumerate(factor.shape):
        if scale.shape[dim] != size:
            scale = scale.repeat_interleave(_BLOCK, dim).narrow(dim, 0, size)
    return factor * scale


def scaled_product(given: dict[str, Any]) -> Tensor:
    """From the arguments by name. The CPU's kernel divides by `scale_result`, and cuBLAS multiplies by it."""
    a, b, scale_a, scale_b = (given[name] for name in ("self", "mat2", "scale_a", "scale_b"))
    if is_blockwise(given):
        result = _scaled_by_block(a, scale_a) @ _scaled_by_block(b, scale_b)
    else:
        result = (a @ b) * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    if given["bias"] is not None:
        result = result + given["bias"].reshape(-1)
    if (scale := given["scale_result"]) is not None:
        result = result * scale.reshape(()) if result.is_cuda else result / scale.reshape(())
    return result
