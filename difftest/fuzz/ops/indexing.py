"""Gathers and scatters. The input rules draw their indices."""

import math
from typing import Any

from difftest.fuzz.builder import Builder, Value
from difftest.fuzz.ops.catalogue import makes, takes

_RANKED = (1, 2, 2, 3)


@makes("gather", "gather", 2)
def _gather(b: Builder, op: str) -> list[Value]:
    x, random = b.subject(ranks=_RANKED, least=1), b.random
    dim = random.dim(x.rank)
    shape = [random.pick(size, random.randint(1, size)) for size in x.shape]
    shape[dim] = random.size()
    return b.call(op, x, dim, b.index(shape))


@makes("gather", "index_select", 2)
def _index_select(b: Builder, op: str) -> list[Value]:
    x, random = b.subject(ranks=_RANKED, least=1), b.random
    dim = random.dim(x.rank)
    return b.call(op, x, dim, b.index(random.pick([random.size()], [random.size()], []), random.pick("i64", "i32")))


def _indices(b: Builder, x: Value, distinct: bool) -> list[Value | None]:
    random = b.random
    dims = sorted(random.sample(range(x.rank), 1 if distinct else random.randint(1, x.rank)))
    shape = [random.randint(1, x.shape[dims[0]])] if distinct else random.shape(random.pick(1, 1, 2), 1)
    return [b.index(shape, distinct=distinct) if dim in dims else None for dim in range(dims[-1] + 1)]


@makes("gather", "index.Tensor", 2)
def _index(b: Builder, op: str) -> list[Value]:
    x = b.subject(ranks=_RANKED, least=1)
    return b.call(op, x, _indices(b, x, False))


@makes("scatter", "index_put", 3)
def _index_put(b: Builder, op: str) -> list[Value]:
    x, random = b.subject(ranks=_RANKED, least=1), b.random
    accumulate = random.flag()
    if random.chance(0.3):
        return b.call(op, x, [b.index(x.shape[: random.randint(1, x.rank)], "b8")], b.new((), x.dtype), accumulate)
    indices = _indices(b, x, not accumulate)
    shape = x.tensor[tuple(slice(None) if index is None else index.tensor for index in indices)].shape
    return b.call(op, x, indices, b.beside(shape, x.dtype, broadcast=True), accumulate)


@makes("scatter", "scatter_add scatter_reduce.two", 1.5)
@makes("scatter", "scatter.src scatter.value", 1.5, overwrites=True)
def _scatter(b: Builder, op: str, overwrites: bool = False) -> list[Value]:
    x, random = b.subject(ranks=_RANKED, least=1), b.random
    dim = random.dim(x.rank)
    shape = [random.pick(size, random.randint(1, size)) for size in x.shape]
    shape[dim] = shape[dim] if overwrites else random.size(1)
    index = b.index(shape, distinct=overwrites)
    if takes(op, "value"):
        return b.call(op, x, dim, index, random.number(x.dtype, exact=True))
    source = b.beside([size + random.pick(0, 0, 0, 1) for size in shape], x.dtype)
    if not takes(op, "reduce"):
        return b.call(op, x, dim, index, source)
    how = random.pick("sum", "prod", "mean", "amax", "amin")
    return b.call(op, x, dim, index, source, how, include_self=random.flag())


@makes("scatter", "index_fill.int_Scalar")
@makes("scatter", "index_copy", overwrites=True)
@makes("scatter", "index_add")
def _along(b: Builder, op: str, overwrites: bool = False) -> list[Value]:
    x, random = b.subject(ranks=_RANKED, least=1), b.random
    dim = random.dim(x.rank)
    count = random.randint(1, x.shape[dim])
    index, number = b.index([count], distinct=overwrites), random.number(x.dtype, exact=True)
    source: Any = number if takes(op, "value") else b.beside(x.shape_with(dim, count), x.dtype)
    return b.call(op, x, dim, index, source, **({"alpha": number} if takes(op, "alpha") and random.flag() else {}))


@makes("scatter", "masked_scatter", 0.7)
def _masked_scatter(b: Builder, op: str) -> list[Value]:
    x = b.subject()
    return b.call(op, x, b.beside(x.shape, "b8", broadcast=True), b.beside([math.prod(x.shape)], x.dtype))


@makes("gather", "embedding")
def _embedding(b: Builder, op: str) -> list[Value]:
    weight = b.subject("f", [2], least=1)
    return b.call(op, weight, b.index(b.random.shape(b.random.pick(1, 2))[:2], b.random.pick("i64", "i32")))


@makes("network", "embedding_dense_backward", 0.7)
def _embedding_backward(b: Builder, op: str) -> list[Value]:
    grad, random = b.subject("f", [2, 3], least=1), b.random
    rows = random.size(1)
    return b.call(op, grad, b.index(grad.shape[:-1]), rows, random.pick(-1, 0, rows - 1), random.chance(0.3))


@makes("alone", "_embedding_bag", 0.5)
def _embedding_bag(b: Builder, op: str) -> list[Value]:
    weight, random = b.subject("f", [2], least=1), b.random
    indices, offsets = b.index([random.size(1)], distinct=True), b.index([random.randint(1, 4)], distinct=True)
    return b.call(op, weight, indices, offsets, False, random.randrange(3))


@makes("alone", "nonzero", 0.5)
def _nonzero(b: Builder, op: str) -> list[Value]:
    return b.call(op, b.subject())
