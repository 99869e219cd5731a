"""Views, copies and padding: operators that move elements without arithmetic."""

import math
from collections.abc import Sequence
from itertools import accumulate

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .registry import Inexpressible, Ints, Scalar, Site, along, axis, cast, lowers, pullback


@lowers("detach")
def detach(site: Site, x: Array) -> Array:
    return lax.stop_gradient(x)


@lowers("alias clone _to_copy lift_fresh lift_fresh_copy")
def identity(site: Site, x: Array, *_: object) -> Array:
    return x


@lowers("view _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze")
def reshape(site: Site, x: Array, *_: object) -> Array:
    return x.reshape(site.shape)


@lowers("view.dtype")
def reinterpret(site: Site, x: Array, *_: object) -> Array:
    if any(dtype.kind in "bc" for dtype in (x.dtype, site.dtype)):
        raise Inexpressible("boolean or complex dtypes")
    if site.dtype.itemsize > x.dtype.itemsize:
        x = x.reshape(*site.shape, site.dtype.itemsize // x.dtype.itemsize)
    return lax.bitcast_convert_type(x, site.dtype).reshape(site.shape)


@lowers("view_as_real")
def view_as_real(site: Site, x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1)


@lowers("view_as_complex")
def view_as_complex(site: Site, x: Array) -> Array:
    x = x.astype(jnp.finfo(site.dtype).dtype)
    return lax.complex(x[..., 0], x[..., 1])


@lowers("expand")
def expand(site: Site, x: Array, *_: object) -> Array:
    return jnp.broadcast_to(x, site.shape)


@lowers("permute")
def permute(site: Site, x: Array, dims: Ints) -> Array:
    return jnp.transpose(x, dims)


@lowers("transpose.int t")
def transpose(site: Site, x: Array, first: int = 0, second: int = -1) -> Array:
    return jnp.swapaxes(x, first, second) if x.ndim else x


@lowers("slice.Tensor")
def slice_(site: Site, x: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    start, end, _ = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, axis(x, dim))


@lowers("select.int")
def select(site: Site, x: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(x, index, axis(x, dim), keepdims=False)


@lowers("split_with_sizes split.Tensor")
def split(site: Site, x: Array, sizes: object, dim: int) -> list[Array]:
    lengths = [result.shape[dim] for result in site.results]
    return [slice_(site, x, dim, end - n, end, 1) for n, end in zip(lengths, accumulate(lengths), strict=True)]


@lowers("unbind.int")
def unbind(site: Site, x: Array, dim: int) -> list[Array]:
    return [select(site, x, dim, index) for index in range(x.shape[dim])]


@lowers("diagonal")
def diagonal(site: Site, x: Array, offset: int, first: int, second: int) -> Array:
    steps = np.arange(site.shape[-1])
    return jnp.moveaxis(x, (first, second), (-2, -1))[..., steps + max(-offset, 0), steps + max(offset, 0)]


@lowers("diagonal_scatter")
def diagonal_scatter(site: Site, x: Array, src: Array, offset: int, first: int, second: int) -> Array:
    steps = np.arange(src.shape[-1])
    place = jnp.moveaxis(x, (first, second), (-2, -1)).at[..., steps + max(-offset, 0), steps + max(offset, 0)]
    return jnp.moveaxis(place.set(cast(src, x.dtype)), (-2, -1), (first, second))


@lowers("slice_scatter")
def slice_scatter(site: Site, x: Array, src: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    dim, src = axis(x, dim), cast(src, x.dtype)
    start, _, _ = slice(start, end, step).indices(x.shape[dim])
    if src.size == 0:
        return x
    if step == 1:
        return lax.dynamic_update_slice_in_dim(x, src, start, dim)
    padding = [(0, 0, 0)] * x.ndim
    padding[dim] = (start, x.shape[dim] - start - (src.shape[dim] - 1) * step - 1, step - 1)
    inside = lax.pad(jnp.ones(src.shape, bool), False, padding)
    return jnp.where(inside, lax.pad(src, jnp.zeros((), x.dtype), padding), x)


@lowers("select_scatter")
def select_scatter(site: Site, x: Array, src: Array, dim: int, index: int) -> Array:
    return lax.dynamic_update_index_in_dim(x, cast(src, x.dtype), index % x.shape[dim], axis(x, dim))


def _addresses(size: Ints, stride: Ints, offset: int) -> Array:
    addresses = jnp.full(tuple(size), offset, jnp.int64)
    for dim, step in enumerate(stride):
        addresses += lax.broadcasted_iota(jnp.int64, tuple(size), dim) * step
    return addresses


# `Memory` emits these two, always on a whole storage as a vector, and nothing else reaches them.


@lowers("as_strided")
def as_strided(site: Site, memory: Array, size: Ints, stride: Ints, offset: int) -> Array:
    count = math.prod(size)
    if count == 0:
        return jnp.zeros(tuple(size), memory.dtype)
    order = sorted(range(len(size)), key=lambda dim: -stride[dim])
    stored = [size[dim] for dim in order]
    if all(size[dim] == 1 or stride[dim] == math.prod(stored[n + 1 :]) for n, dim in enumerate(order)):
        return memory[offset : offset + count].reshape(stored).transpose([order.index(d) for d in range(len(size))])
    return memory[_addresses(size, stride, offset)]


@lowers("as_strided_scatter")
def as_strided_scatter(site: Site, memory: Array, src: Array, size: Ints, stride: Ints, offset: int) -> Array:
    return memory.at[_addresses(size, stride, offset)].set(src) if src.size else memory


@lowers("cat")
def cat(site: Site, tensors: Sequence[Array], dim: int) -> Array:
    # An empty vector may join tensors of any rank.
    parts = [cast(x, site.dtype) for x in tensors if x.size]
    return jnp.concatenate(parts, dim) if parts else jnp.zeros(site.shape, site.dtype)


@lowers("stack")
def stack(site: Site, tensors: Sequence[Array], dim: int) -> Array:
    return jnp.stack([cast(x, site.dtype) for x in tensors], dim)


@lowers("repeat")
def repeat(site: Site, x: Array, repeats: Ints) -> Array:
    return jnp.tile(x, tuple(repeats))


@lowers("flip")
def flip(site: Site, x: Array, dims: Ints) -> Array:
    return lax.rev(x, [axis(x, dim) for dim in dims]) if x.ndim else x


@lowers("constant_pad_nd")
def constant_pad(site: Site, x: Array, pad: Ints, value: Scalar) -> Array:
    padding = [(pad[n], pad[n + 1], 0) for n in range(0, len(pad), 2)]
    return lax.pad(x, cast(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(padding)) + padding[::-1])


@lowers("reflection_pad1d reflection_pad2d reflection_pad3d", reflect=True)
@lowers("replication_pad1d replication_pad2d replication_pad3d", reflect=False)
def edge_pad(site: Site, x: Array, pad: Ints, *, reflect: bool) -> Array:
    for n in range(len(pad) // 2):
        dim, last = x.ndim - 1 - n, x.shape[-1 - n] - 1
        source = np.arange(-pad[2 * n], last + 1 + pad[2 * n + 1])
        x = jnp.take(x, last - abs(last - abs(source)) if reflect else source.clip(0, last), dim, mode="clip")
    return x


@lowers("reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward", reflect=True)
@lowers("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward", reflect=False)
def edge_pad_backward(site: Site, grad: Array, x: Array, pad: Ints, *, reflect: bool) -> Array:
    return pullback(lambda x: edge_pad(site, x, pad, reflect=reflect), x.shape, grad)


@lowers("unfold")
def unfold(site: Site, x: Array, dim: int, size: int, step: int) -> Array:
    if x.ndim == 0:
        return x.reshape(1)[:size]
    dim = axis(x, dim)
    windows = np.arange(0, x.shape[dim] - size + 1, step)[:, None] + np.arange(size)
    return jnp.moveaxis(jnp.take(x, windows, dim, mode="clip"), dim + 1, -1)


@lowers("unfold_backward")
def unfold_backward(site: Site, grad: Array, shape: Ints, dim: int, size: int, step: int) -> Array:
    return pullback(lambda x: unfold(site, x, dim, size, step), shape, grad)


@lowers("tril", lower=True)
@lowers("triu", lower=False)
def triangle(site: Site, x: Array, offset: int, *, lower: bool) -> Array:
    above = jnp.arange(x.shape[-1]) - along(jnp.arange(x.shape[-2]), 0, 2)
    keep = above <= offset if lower else above >= offset
    return jnp.where(keep, x, jnp.zeros((), x.dtype))
