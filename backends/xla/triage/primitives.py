"""What JAX's primitives mean, in NumPy and SciPy alone: a second opinion that shares no code with XLA.

Each takes its operands by position and its parameters by name. Floats arrive in double precision, and the caller
rounds the results. Where the specification leaves a case open, as for integer division by zero, XLA's choice is taken.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import special

Array = np.ndarray


def _whole(x: Array) -> bool:
    return x.dtype.kind in "iu"


def _rem(x: Array, y: Array, **_: Any) -> Array:
    return np.where(y == 0, x, np.fmod(x, y)) if _whole(x) else np.fmod(x, y)


def _div(x: Array, y: Array, **_: Any) -> Array:
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y) if _whole(x) else x / y


def _extreme(pick: Any, negative_wins: bool) -> Callable[..., Array]:
    """NumPy does not order the two zeros."""
    return lambda x, y, **_: np.where(x == y, np.where(np.signbit(x.real) == negative_wins, x, y), pick(x, y))


def _complex(real: Array, imag: Array) -> Array:
    return np.stack(np.broadcast_arrays(real, imag), -1).view(np.complex128)[..., 0]


def _round(x: Array, rounding_method: Any) -> Array:
    away = np.where(np.abs(x - np.trunc(x)) >= 0.5, np.trunc(x) + np.sign(x), np.trunc(x))
    return np.rint(x) if rounding_method.name == "TO_NEAREST_EVEN" else away


def _convert(x: Array, new_dtype: np.dtype, **_: Any) -> Array:
    x = x.real if new_dtype.kind not in "cb" else x
    if x.dtype.kind != "f" or new_dtype.kind not in "iu":
        return x
    low, high = np.iinfo(new_dtype).min, np.iinfo(new_dtype).max
    inside = np.where((x > low) & (x < high), x, 0).astype(new_dtype)
    return np.where(x >= high, new_dtype.type(high), np.where(x <= low, new_dtype.type(low), inside))


def _select(which: Array, *cases: Array) -> Array:
    return np.choose(which.astype(np.intp), cases)


def _broadcast(x: Array, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Array:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]), shape)


def _iota(shape: Sequence[int], dimension: int, **_: Any) -> Array:
    return _broadcast(np.arange(shape[dimension]), shape, [dimension])


def _reshape(x: Array, new_sizes: Sequence[int], dimensions: Sequence[int] | None, **_: Any) -> Array:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: Array, start_indices: Any, limit_indices: Any, strides: Any) -> Array:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _box(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> tuple[slice, ...]:
    firsts = [min(max(int(at), 0), length - size) for at, length, size in zip(starts, x.shape, sizes, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _update_slice(x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[_box(x, starts, update.shape)] = update
    return result


def _pad(x: Array, value: Any, padding_config: Sequence[Sequence[int]]) -> Array:
    for dim, (low, high, gap) in enumerate(padding_config):
        rows = np.moveaxis(x, dim, 0)
        padded = np.full((low + high + len(rows) + gap * max(len(rows) - 1, 0), *rows.shape[1:]), value, x.dtype)
        places = low + np.arange(len(rows)) * (gap + 1)
        inside = (places >= 0) & (places < len(padded))
        padded[places[inside]] = rows[inside]
        x = np.moveaxis(padded, 0, dim)
    return x


def windows(
    x: Array,
    fill: Any,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    base_dilation: Any,
    window_dilation: Any,
    **_: Any,
) -> Iterator[Array]:
    """For each place in the window, the element there of every window."""
    x = _pad(x, fill, [(low, high, gap - 1) for (low, high), gap in zip(padding, base_dilation, strict=True)])
    reach = (np.array(window_dimensions) - 1) * window_dilation
    starts = np.maximum(np.array(x.shape) - reach, 0)
    for place in np.ndindex(*window_dimensions):
        first = np.array(place) * window_dilation
        yield _slice(x, first, first + starts, list(window_strides))


def _identity(x: Array, of: Any) -> Any:
    if of is np.add or x.dtype == bool:
        return of is np.minimum
    limits = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if _whole(x) else (-np.inf, np.inf)
    return limits[of is np.minimum]


def _reduce(combine: Any) -> Callable[..., Array]:
    def reduce(x: Array, axes: Sequence[int], **_: Any) -> Array:
        start = {"initial": _identity(x, combine)} if combine.identity is None else {}
        return combine.reduce(x, tuple(axes), **start)

    return reduce


def _reduce_window(combine: Any) -> Callable[..., Array]:
    return lambda x, **window: functools.reduce(combine, windows(x, _identity(x, combine), **window))


def _cumulative(combine: Any) -> Callable[..., Array]:
    def scan(x: Array, axis: int, reverse: bool) -> Array:
        flipped = (axis,) if reverse else ()
        return np.flip(combine.accumulate(np.flip(x, flipped), axis), flipped)

    return scan


def _dot(x: Array, y: Array, dimension_numbers: Any, preferred_element_type: Any, **_: Any) -> Array:
    def stacked(z: Array, summed: Sequence[int], batch: Sequence[int]) -> tuple[Array, list[int]]:
        free = [dim for dim in range(z.ndim) if dim not in (*summed, *batch)]
        sizes = [math.prod(z.shape[dim] for dim in dims) for dims in (batch, free, summed)]
        z = z.astype(preferred_element_type or z.dtype) if _whole(z) else z
        return z.transpose(*batch, *free, *summed).reshape(sizes), [z.shape[dim] for dim in free]

    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    (left, rows), (right, columns) = stacked(x, x_summed, x_batch), stacked(y, y_summed, y_batch)
    return (left @ right.swapaxes(1, 2)).reshape([*(x.shape[dim] for dim in x_batch), *rows, *columns])


def _convolve(x: Array, weight: Array, *, dimension_numbers: Any, **p: Any) -> Array:
    x, weight = x.transpose(dimension_numbers.lhs_spec), weight.transpose(dimension_numbers.rhs_spec)
    axis, count = (0, p["batch_group_count"]) if p["batch_group_count"] > 1 else (1, p["feature_group_count"])
    x = np.stack(np.split(x, count, axis)).swapaxes(1, 2)  # group, channel, batch, space
    weight = np.stack(np.split(weight, count))  # group, feature, channel, space
    kernel, outer = weight.shape[3:], (1, 1, 1)
    strides, spread, gaps = ((*outer, *p[key]) for key in ("window_strides", "lhs_dilation", "rhs_dilation"))
    parts = windows(x, 0, outer + kernel, strides, [(0, 0)] * 3 + list(p["padding"]), spread, gaps)
    numbers = (((2,), (1,)), ((0,), (0,)))
    total: Any = sum(
        _dot(weight[(..., *place)], part, numbers, None) for place, part in zip(np.ndindex(kernel), parts, strict=True)
    )
    total = total.reshape(count * total.shape[1], *total.shape[2:]).swapaxes(0, 1)
    return total.transpose(np.argsort(dimension_numbers.out_spec))


def _addresses(
    shape: Sequence[int], indices: Array, sizes: Sequence[int], numbers: Sequence[Any], mode: Any, rank: int
) -> tuple[tuple[Array, ...], Array]:
    """The operand's index for each element that is gathered or scattered, and whether its slice is within bounds."""
    window_dims, collapsed, index_map, operand_batch, indices_batch = numbers
    batch_dims = [dim for dim in range(rank) if dim not in window_dims]
    sliced = [dim for dim in range(len(shape)) if dim not in (*collapsed, *operand_batch)]
    extent = dict(zip(batch_dims, indices.shape, strict=False))
    extent |= {at: sizes[dim] for at, dim in zip(window_dims, sliced, strict=True)}
    whole = [extent[dim] for dim in range(rank)]
    index, valid = [np.zeros(whole, np.int64) for _ in shape], np.ones(whole, bool)
    for position, dim in enumerate(index_map):
        start = _broadcast(indices[..., position].astype(np.int64), whole, batch_dims)
        index[dim] += np.clip(start, 0, shape[dim] - sizes[dim])
        valid &= (index[dim] == start) | (mode.name == "CLIP")
    for dim, position in zip(operand_batch, indices_batch, strict=True):
        index[dim] += _iota(whole, batch_dims[position])
    for dim, at in zip(sliced, window_dims, strict=True):
        index[dim] += _iota(whole, at)
    return tuple(index), valid


def _gather(x: Array, indices: Array, dimension_numbers: Any, slice_sizes: Any, mode: Any, **p: Any) -> Array:
    rank = indices.ndim - 1 + len(dimension_numbers.offset_dims)
    index, valid = _addresses(x.shape, indices, slice_sizes, dimension_numbers, mode, rank)
    found = np.broadcast_to(x[index], valid.shape)
    return np.where(valid, found, np.asarray(p["fill_value"], x.dtype)) if mode.name == "FILL_OR_DROP" else found


def _scatter(combine: Any) -> Callable[..., Array]:
    def scatter(x: Array, indices: Array, updates: Array, dimension_numbers: Any, mode: Any, **_: Any) -> Array:
        window_dims, inserted, _map, operand_batch, _batch = dimension_numbers
        extents = (updates.shape[dim] for dim in window_dims)
        sizes = [1 if dim in (*inserted, *operand_batch) else next(extents) for dim in range(x.ndim)]
        index, valid = _addresses(x.shape, indices, sizes, dimension_numbers, mode, updates.ndim)
        places = np.broadcast_to(np.arange(x.size).reshape(x.shape)[index], valid.shape)[valid]
        result = x.flatten()
        (np.put if combine is None else combine.at)(result, places, updates[valid])
        return result.reshape(x.shape)

    return scatter


def _sort(*operands: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    order = np.lexsort(operands[:num_keys][::-1], dimension)
    return [np.take_along_axis(x, order, dimension) for x in operands]


def _top_k(x: Array, k: int, axis: int = -1, is_stable: bool = True) -> list[Array]:
    # Floats are in IEEE's total order, which is that of their bits read as sign and magnitude.
    key = x if x.dtype.kind != "f" else np.where(np.signbit(x), ~np.abs(x).view(np.int64), x.view(np.int64))
    order = np.argsort(~key, axis, kind="stable").take(np.arange(k), axis)
    return [np.take_along_axis(x, order, axis), order]


def _fft(x: Array, fft_type: Any, fft_lengths: Sequence[int]) -> Array:
    return getattr(np.fft, f"{fft_type.name.lower()}n")(x, fft_lengths, range(-len(fft_lengths), 0))


def _shift_right_logical(x: Array, y: Array) -> Array:
    return x.astype(f"u{x.itemsize}") >> y.astype(f"u{x.itemsize}")


def _bitcast(x: Array, new_dtype: np.dtype) -> Array:
    return x.flatten().view(new_dtype)


def _ignoring_params(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **_: function(*operands)


_AS_IN_NUMPY = "abs add ceil conj cos cosh exp exp2 expm1 floor imag log log1p real sin sinh sqrt square tan tanh cbrt"
_ELEMENTWISE: dict[str, Any] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "pow": np.power,
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "is_finite": np.isfinite,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "digamma": special.digamma,
    "erf": special.erf,
    "erfc": special.erfc,
    "erf_inv": special.erfinv,
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, special.gammaln(x)),
}
_COMBINERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}

ON_BITS: dict[str, Callable[..., Any]] = {"bitcast_convert_type": _bitcast, "nextafter": np.nextafter}
"""These take their operands in their own dtypes."""

PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: _ignoring_params(function) for name, function in _ELEMENTWISE.items()},
    **{f"reduce_{name}": _reduce(combine) for name, combine in _COMBINERS.items()},
    **{f"reduce_{name}": _reduce(_ELEMENTWISE[name]) for name in ("and", "or", "xor")},
    **{f"reduce_window_{name}": _reduce_window(_COMBINERS[name]) for name in ("sum", "max", "min")},
    **{f"cum{name}": _cumulative(combine) for name, combine in _COMBINERS.items()},
    "cumlogsumexp": _cumulative(np.logaddexp),
    "scatter": _scatter(None),
    "scatter-add": _scatter(np.add),
    "scatter-mul": _scatter(np.multiply),
    "scatter-max": _scatter(np.maximum),
    "scatter-min": _scatter(np.minimum),
    "gather": _gather,
    "max": _extreme(np.maximum, False),
    "min": _extreme(np.minimum, True),
    "div": _div,
    "rem": _rem,
    "round": _round,
    "complex": _complex,
    "integer_pow": lambda x, y: x**y,
    "shift_right_logical": _shift_right_logical,
    "convert_element_type": _convert,
    "select_n": _select,
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "reshape": _reshape,
    "squeeze": lambda x, dimensions: np.squeeze(x, tuple(dimensions)),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, tuple(dimensions)),
    "tile": lambda x, reps: np.tile(x, reps),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "slice": _slice,
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_box(x, starts, slice_sizes)],
    "dynamic_update_slice": _update_slice,
    "pad": _pad,
    "argmax": lambda x, axes, **_: np.argmax(x, axes[0]),
    "argmin": lambda x, axes, **_: np.argmin(x, axes[0]),
    "sort": _sort,
    "top_k": _top_k,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "fft": _fft,
}
