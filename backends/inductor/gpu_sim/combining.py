"""Reductions and scans in a logarithmic number of steps, each of which calls the kernel's function on whole blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle


def tensor_of(data: np.ndarray, dtype: tl.dtype) -> tl.tensor:
    """The first axis is that of the programs."""
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape[1:])) if data.ndim > 1 else dtype)


def _several(value: Any) -> list[tl.tensor]:
    return [value] if isinstance(value, tl.tensor) else list(value)


def _as_given(given: Any, arrays: Sequence[np.ndarray]) -> Any:
    tensors = tuple(tensor_of(data, like.dtype) for data, like in zip(arrays, _several(given), strict=True))
    return tensors[0] if isinstance(given, tl.tensor) else tensors


def _arrays(given: Any) -> Sequence[np.ndarray]:
    return np.broadcast_arrays(*(each.handle.data for each in _several(given)))


def _combined(combine: Callable[..., Any], given: Any, left: Any, right: Any) -> list[np.ndarray]:
    results = _several(combine(*_several(_as_given(given, left)), *_several(_as_given(given, right))))
    return [np.broadcast_to(each.handle.data, left[0].shape) for each in results]


def reduce(input: Any, axis: Any, combine_fn: Callable[..., Any], keep_dims: Any = False, **_: Any) -> Any:
    arrays, axis = _arrays(input), tl.core._unwrap_if_constexpr(axis)
    count, *shape = arrays[0].shape
    reduced = range(len(shape)) if axis is None else [axis % len(shape)]
    rows = [data.reshape(count, -1) if axis is None else np.moveaxis(data, reduced[0] + 1, -1) for data in arrays]
    while half := rows[0].shape[-1] // 2:
        rows = _combined(combine_fn, input, [row[..., :half] for row in rows], [row[..., half:] for row in rows])
    kept = [1 if n in reduced else size for n, size in enumerate(shape) if keep_dims or n not in reduced]
    return _as_given(input, [row.reshape(count, *kept) for row in rows])


def associative_scan(input: Any, axis: Any, combine_fn: Callable[..., Any], reverse: Any = False, **_: Any) -> Any:
    """Sklansky's: each step combines half of the elements, so that a block's sizes stay powers of two."""
    arrays, order = _arrays(input), -1 if reverse else 1
    axis = int(axis) % (arrays[0].ndim - 1) + 1
    rows = [np.moveaxis(data, axis, -1)[..., ::order].copy() for data in arrays]
    for step in (2**n for n in range(rows[0].shape[-1].bit_length() - 1)):
        later = np.flatnonzero(np.arange(rows[0].shape[-1]) & step)
        earlier = [row[..., later // step * step - 1] for row in rows]
        for row, new in zip(rows, _combined(combine_fn, input, earlier, [r[..., later] for r in rows]), strict=True):
            row[..., later] = new
    return _as_given(input, [np.moveaxis(row[..., ::order], -1, axis) for row in rows])
