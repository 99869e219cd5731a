"""Operators rewritten as other ATen operators: by torch's core decompositions, and by ours where those fall short."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table
from torch._ops import OpOverload
from torch._prims_common import get_computation_dtype, suggest_memory_format
from torch.utils._pytree import tree_map_only

from difftest.backend import Declined, empty_result

from .rules.registry import overloads

aten = torch.ops.aten
F = TypeVar("F", bound=Callable[..., Any])

OURS: dict[OpOverload, Callable[..., Any]] = {}
"""Each takes all its schema's arguments by position, sets its results' dtypes, and may return NotImplemented."""

# Outside the core set, but their decompositions are direct enough to trust.
_MORE = frozenset(overloads("permute_copy unbind_copy.int view_copy view_copy.dtype narrow_copy"))
# These decompositions round to f16 at each step, where eager computes in f32 and rounds once.
_ROUNDED_ONCE = frozenset(
    overloads(
        """
        _euclidean_dist _fused_rms_norm _fused_rms_norm_backward _prelu_kernel_backward _safe_softmax
        _weight_norm_interface addr affine_grid_generator
        binary_cross_entropy_with_logits index_add linalg_cross multi_margin_loss multilabel_margin_loss_forward mv
        nll_loss_backward nll_loss_forward nll_loss2d_backward nll_loss2d_forward renorm soft_margin_loss
        """
    )
)


class Padded(NamedTuple):
    """A result whose length depends on data: as many rows as there could be, and how many there are."""

    rows: Tensor
    count: Tensor  # type: ignore[assignment]


@functools.cache
def _core() -> dict[Any, Callable[..., Any]]:
    return dict(_core_aten_decompositions_post_autograd())


def in_core(op: OpOverload) -> bool:
    """Whether torch's decomposition is looked for in its core set, and not in its full table."""
    return op not in _MORE


def is_widened(op: OpOverload) -> bool:
    return op in _ROUNDED_ONCE


@functools.cache
def from_torch(op: OpOverload) -> Callable[..., Any] | None:
    found = _core().get(op) if in_core(op) else decomposition_table.get(op)
    if found is None or not is_widened(op):
        return found

    def widened(*args: Any, **kwargs: Any) -> Any:
        return found(*tree_map_only(Tensor, _wide, args), **tree_map_only(Tensor, _wide, kwargs))

    return widened


def _wide(x: Tensor) -> Tensor:
    return x.to(get_computation_dtype(x.dtype))


def _decomposes(*ops: OpOverload) -> Callable[[F], F]:
    def register(function: F) -> F:
        for op in ops:
            if OURS.setdefault(op, function) is not function:
                raise ValueError(f"{op} has two decompositions")
        return function

    return register


def _rnn_gradients(given: dict[str, Any]) -> tuple[Any, ...]:
    x, hx, cx = (None if given[name] is None else torch.empty_like(given[name]) for name in ("input", "hx", "cx"))
    return x, hx, cx, [torch.empty_like(weight) for weight in given["weight"]]


def _attention_on_cpu(given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """torch 2.11's meta kernel gives an f32 logsumexp in f64 too."""
    output, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(**given)
    return output, logsumexp.to(get_computation_dtype(output.dtype))


SHAPES: dict[OpOverload, Callable[[dict[str, Any]], Any]] = {
    # Its meta kernel hands back the weight buffer that it was given, which would pass for a write to it.
    aten._cudnn_rnn.default: lambda given: aten._cudnn_rnn(**given | {"weight_buf": None}),
    aten._cudnn_rnn_backward.default: _rnn_gradients,
    aten._grouped_mm.default: lambda given: empty_result(aten._grouped_mm.default, given),
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention_on_cpu,
}
"""Fake results, from the arguments by name, for operators that have a rule but no usable meta kernel."""


@_decomposes(aten.nonzero.default)
def _nonzero(x: Tensor) -> Padded:
    return Padded(aten.nonzero_static(x, size=x.numel(), fill_value=0), (x != 0).sum())


@_decomposes(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Padded:
    x, mask = torch.broadcast_tensors(x, mask)
    return _index(x.reshape(-1), [mask.reshape(-1)])


@_decomposes(aten.index.Tensor)
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    masks = [index for index in indices if index is not None and index.dtype in (torch.bool, torch.uint8)]
    if not masks:
        return NotImplemented
    if masks[0] is not indices[0] or any(index is not None for index in indices[1:]) or masks[0].ndim == 0:
        raise Declined("difftest's XLA rule for aten.index.Tensor takes a mask only as the first and only index")
    rows, count = _nonzero(masks[0])
    return Padded(aten.index(x, rows.unbind(1)), count)


@_decomposes(aten._local_scalar_dense.default)
def _item(x: Tensor) -> None:
    raise Declined("the program turns a tensor into a Python number, which a compiled XLA program cannot do")


@_decomposes(aten.as_strided_copy.default)
def _as_strided_copy(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    return x.as_strided(size, stride, offset).clone(memory_format=torch.contiguous_format)


@_decomposes(aten.as_strided_scatter.default)
def _as_strided_scatter(x: Tensor, src: Tensor, size: Sequence[int], stride: Sequence[int], offset: Any) -> Tensor:
    # Eager copies the whole storage and keeps the layout, unless the tensor is a broadcast.
    if any(step == 0 and length > 1 for length, step in zip(x.shape, x.stride(), strict=True)):
        result = x.clone()
    else:
        memory = x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0).clone()
        result = memory.as_strided(x.shape, x.stride(), x.storage_offset())
    result.as_strided(size, stride, offset).copy_(src)
    return result


@_decomposes(aten._index_put_impl_.default)
def _index_put_impl(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool, unsafe: bool) -> Any:
    return aten.index_put_(x, indices, values, accumulate)


@_decomposes(torch.ops.prims.copy_strided.default)
def _copy_strided(x: Tensor, stride: Sequence[int]) -> Tensor:
    return torch.empty_strided(x.shape, stride, dtype=x.dtype, device=x.device).copy_(x)


@_decomposes(aten.bernoulli_.float)
def _bernoulli(x: Tensor, p: float, generator: None) -> Tensor:
    return x.copy_(torch.rand(x.shape, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device) < p)


# The norms are ours because torch's decompositions give their statistics and gradients other dtypes than eager does.


def _parameter_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    return next((parameter.dtype for parameter in parameters if parameter is not None), x.dtype)


def _saved_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    return _parameter_dtype(x, *parameters) if x.device.type == "cpu" else get_computation_dtype(x.dtype)


def _channels(parameter: Tensor, x: Tensor) -> Tensor:
    return _wide(parameter).reshape(x.shape[1], *[1] * (x.ndim - 2))


def _like(result: Tensor, x: Tensor) -> Tensor:
    return result.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _sum(x: Tensor, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    return x.sum(list(dims), keepdim) if dims else x


def _normalised_backward(grad: Tensor, unit: Tensor, rstd: Tensor, dims: Sequence[int]) -> Tensor:
    """The gradient of `unit = (x - mean) * rstd`, where the statistics are those of x over `dims`."""
    return (grad - grad.mean(list(dims), True) - unit * (grad * unit).mean(list(dims), True)) * rstd


@_decomposes(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    wide = _wide(x)  # once, so that the terms of its gradient cancel before they are rounded
    if training:
        var, mean = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
        count = x.numel() // max(x.shape[1], 1)
        if running_mean is not None:
            running_mean.copy_(momentum * mean.detach() + (1 - momentum) * _wide(running_mean))
        if running_var is not None:
            unbiased = var.detach() * (count / (count - 1) if count != 1 else math.nan)
            running_var.copy_(momentum * unbiased + (1 - momentum) * _wide(running_var))
    else:
        var, mean = _wide(running_var), _wide(running_mean)
    rstd = torch.rsqrt(var + eps)
    if training and eps == 0 and x.device.type == "cpu":
        rstd = torch.where(var == 0, 0, rstd)
    result = (wide - _channels(mean, x)) * _channels(rstd, x)
    result = result if weight is None else result * _channels(weight, x)
    result = result if bias is None else result + _channels(bias, x)
    if not training and x.device.type == "cpu":
        mean, rstd = mean[:0], rstd[:0]
    saved = _saved_dtype(x, weight, bias, running_mean, running_var)
    return _like(result, x), mean.to(saved, copy=True), rstd.to(saved)


@_decomposes(aten._native_batch_norm_legit.no_stats)
def _batch_norm_no_stats(x: Tensor, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> Any:
    return _batch_norm(x, weight, bias, None, None, training, momentum, eps)


@_decomposes(aten._native_batch_norm_legit_no_training.default)
def _batch_norm_no_training(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, momentum: float, eps: float) -> Any:
    return _batch_norm(x, weight, bias, mean, var, False, momentum, eps)


@_decomposes(aten.native_batch_norm_backward.default)
def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Any,
    running_mean: Any,
    running_var: Any,
    mean: Any,
    rstd: Any,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Any:
    dtype = weight.dtype if weight is not None else _saved_dtype(x, running_mean, running_var, mean, rstd)
    if not training:
        mean, rstd = running_mean, torch.rsqrt(_wide(running_var) + eps)
    dims = [0, *range(2, x.ndim)]
    grad, rstd = _wide(grad), _channels(rstd, x)
    unit = (_wide(x) - _channels(mean, x)) * rstd
    dx = _normalised_backward(grad, unit, rstd, dims) if training else grad * rstd
    dx = dx if weight is None else dx * _channels(weight, x)
    return _masked(wanted, _like(dx, x), (grad * unit).sum(dims).to(dtype), grad.sum(dims).to(dtype))


def _masked(wanted: Sequence[bool], *results: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(result if keep else None for keep, result in zip(wanted, results, strict=True))


@_decomposes(aten.native_layer_norm.default)
def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    wide = _wide(x)
    var, mean = torch.var_mean(wide, list(range(x.ndim - len(shape), x.ndim)), correction=0, keepdim=True)
    rstd = torch.rsqrt(var + eps)
    result = (wide - mean) * rstd
    result = result if weight is None else result * _wide(weight)
    result = result if bias is None else result + _wide(bias)
    saved = _saved_dtype(x, weight, bias)
    mean = torch.zeros_like(mean) if 0 in shape else mean
    return result.to(x.dtype).contiguous(), mean.to(saved), rstd.to(saved)


@_decomposes(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, rstd: Tensor, weight: Any, bias: Any, wanted: Any
) -> Any:
    outer, inner = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    kept = [*x.shape[: len(outer)], *[1] * len(inner)]
    grad, rstd = _wide(grad), _wide(rstd).reshape(kept)
    unit = (_wide(x) - _wide(mean).reshape(kept)) * rstd
    dx = _normalised_backward(grad if weight is None else grad * _wide(weight), unit, rstd, inner)
    dweight = _sum(grad * unit, outer).to(_parameter_dtype(x, weight))
    dbias = _sum(grad, outer).to(_parameter_dtype(x, bias), copy=True)
    return _masked(wanted, dx.to(x.dtype).contiguous(), dweight, dbias)


@_decomposes(aten.native_group_norm.default)
def _group_norm(x: Tensor, weight: Any, bias: Any, n: int, c: int, area: int, groups: int, eps: float) -> Any:
    grouped = _wide(x).reshape(n, groups, c // groups * area)
    var, mean = torch.var_mean(grouped, [2], correction=0, keepdim=True)
    rstd = torch.rsqrt(var + eps)
    result = ((grouped - mean) * rstd).reshape(x.shape)
    result = result if weight is None else result * _channels(weight, x)
    result = result if bias is None else result + _channels(bias, x)
    saved = _parameter_dtype(x, weight, bias)
    return _like(result, x), mean.squeeze(2).to(saved), rstd.squeeze(2).to(saved)


@_decomposes(aten.native_group_norm_backward.default)
def _group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Any,
    n: int,
    c: int,
    area: int,
    groups: int,
    wanted: Any,
) -> Any:
    shape = (n, groups, c // groups, area)
    grad, rstd = _wide(grad).reshape(shape), _wide(rstd).reshape(n, groups, 1, 1)
    unit = (_wide(x).reshape(shape) - _wide(mean).reshape(n, groups, 1, 1)) * rstd
    scaled = grad if weight is None else grad * _wide(weight).reshape(groups, c // groups, 1)
    dx = _normalised_backward(scaled, unit, rstd, [2, 3]).reshape(x.shape)
    dweight, dbias = (part.sum([0, 3]).reshape(c).to(_parameter_dtype(x, weight)) for part in (grad * unit, grad))
    return _masked(wanted, _like(dx, x), dweight, dbias)
