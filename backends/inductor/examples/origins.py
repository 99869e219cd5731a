"""The ATen calls from which Inductor makes the operators that its patterns name and no program can hold."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


@functools.cache
def _packed_dtypes() -> list[torch.dtype]:
    mkldnn = torch.ops.mkldnn
    halves = {torch.bfloat16: mkldnn._is_mkldnn_bf16_supported(), torch.float16: mkldnn._is_mkldnn_fp16_supported()}
    return [torch.float32, *(dtype for dtype, is_supported in halves.items() if is_supported)]


def _require_packed(x: Tensor, ranks: Sequence[int]) -> None:
    if x.dtype not in _packed_dtypes() or x.dim() not in ranks:
        raise ValueError("freezing would not hand this call to oneDNN")


def _convolution(
    x: Tensor, weight: Tensor, bias: Any, padding: Any, stride: Any, dilation: Any, groups: int, *_: Any
) -> Any:
    _require_packed(x, (4, 5))
    return aten.convolution.default(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)


def _transposed(
    x: Tensor, weight: Tensor, bias: Any, padding: Any, extra: Any, stride: Any, dilation: Any, groups: int, *_: Any
) -> Any:
    _require_packed(x, (4, 5))
    return aten.convolution.default(x, weight, bias, stride, padding, dilation, True, extra, groups)


def _linear(x: Tensor, weight: Tensor, bias: Any, *_: Any) -> Any:
    _require_packed(x, (2, 3))
    return aten.linear.default(x, weight, bias)


def _iota(length: int, *, start: int, step: int, dtype: torch.dtype, **_: Any) -> Any:
    return aten.arange.start_step(start, start + length * step, step, dtype=dtype)


ORIGINS: Mapping[str, Callable[..., Any]] = {
    "prims.convert_element_type.default": lambda x, dtype: aten._to_copy.default(x, dtype=dtype),
    "prims.iota.default": _iota,
    "prims.rev.default": aten.flip.default,
    "mkldnn._convolution_pointwise.default": _convolution,
    "mkldnn._convolution_transpose_pointwise.default": _transposed,
    "mkldnn._linear_pointwise.default": _linear,
}


def takes_constants(op: Any) -> bool:
    """Whether Inductor makes it only if all its tensors but the first are constants."""
    return getattr(op, "namespace", None) == "mkldnn"


def needs_another_batch(op: Any) -> bool:
    """An f32 product of one batch size goes to MKL instead."""
    return ORIGINS.get(str(op)) is _linear
