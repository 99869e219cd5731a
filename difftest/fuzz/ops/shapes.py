"""Views, and operators that rearrange or copy elements."""

import math
from typing import Any

from difftest.fuzz.builder import Builder, DeadEnd, Value
from difftest.fuzz.ops.catalogue import makes, takes
from difftest.program import Symbol

_RANKED = (1, 2, 2, 3, 4)


@makes("view", "slice.Tensor", 6)
def _slice(b: Builder, op: str) -> list[Value]:
    x = b.subject(ranks=_RANKED)
    dim = b.random.dim(x.rank)
    return b.call(op, x, dim, *b.random.part(x.shape[dim]))


@makes("view", "select.int", 3)
def _select(b: Builder, op: str) -> list[Value]:
    x = b.subject(ranks=_RANKED, least=1)
    dim = b.random.dim(x.rank)
    return b.call(op, x, dim, b.random.dim(x.shape[dim]))


@makes("view", "permute transpose.int", 3)
@makes("view", "diagonal", 1.5)
def _permute(b: Builder, op: str) -> list[Value]:
    x = b.subject(ranks=(2, 2, 3, 4))
    order = b.random.sample(range(x.rank), x.rank)
    if takes(op, "dims"):
        return b.call(op, x, order)
    return b.call(op, x, *[b.random.pick(0, 0, 1, -1, -2)] * takes(op, "offset"), *order[:2])


@makes("view", "view reshape", 3)
@makes("rearrange", "resize_", 0.1, resizes=True)
def _reshape(b: Builder, op: str, resizes: bool = False) -> list[Value]:
    x, random = b.subject(), b.random
    left, shape = math.prod(x.shape), []
    for _ in range(random.pick(0, 1, 1, 2) if left else 0):
        shape.append(random.choice([n for n in range(1, min(left, 130) + 1) if left % n == 0]))
        left //= shape[-1]
    if resizes:  # of a copy, to as many elements: any more would be uninitialised
        (x,) = b.call("clone", x, memory_format=Symbol("torch.contiguous_format"))
    shape.insert(random.randint(0, len(shape)), -1 if left and not resizes and random.chance(0.3) else left)
    return b.call(op, x, shape)


@makes("view", "unsqueeze squeeze.dim squeeze.dims alias", 0.7)
def _rank(b: Builder, op: str) -> list[Value]:
    x, random = b.subject(), b.random
    args = {"unsqueeze": [random.dim(x.rank + 1)], "squeeze.dim": [random.dim(x.rank)], "alias": []}
    return b.call(op, x, *args.get(op, [random.dims(x.rank)]))


@makes("view", "expand", 2)
@makes("rearrange", "repeat", 1.5)
def _expand(b: Builder, op: str) -> list[Value]:
    x, random = b.subject(), b.random
    lead = [random.pick(1, 2, 3, 8)] * random.flag()
    if takes(op, "repeats"):
        return b.call(op, x, lead + [random.pick(1, 1, 2, 3) for _ in x.shape])
    return b.call(op, x, lead + [random.size(1) if size == 1 else random.pick(size, -1) for size in x.shape])


@makes("view", "unfold", 1.5)
def _unfold(b: Builder, op: str) -> list[Value]:
    x = b.subject(ranks=_RANKED, least=1)
    dim = b.random.dim(x.rank)
    return b.call(op, x, dim, b.random.randint(1, min(x.shape[dim], 9)), b.random.pick(1, 2, 3))


@makes("view", "split_with_sizes split.Tensor unbind.int", 0.8)
def _split(b: Builder, op: str) -> list[Value]:
    x, random = b.subject(ranks=_RANKED), b.random
    dim = random.dim(x.rank)
    cut = random.randint(0, x.shape[dim])
    sizes: dict[str, list[Any]] = {
        "split_with_sizes": [[cut, x.shape[dim] - cut]],
        "split.Tensor": [max(cut, 1)],
        "unbind.int": [],
    }
    return b.call(op, x, *sizes[op], dim)


@makes("view", "as_strided", 0.7)
def _as_strided(b: Builder, op: str) -> list[Value]:
    """Only of an input that fills its storage. The layout of a computed tensor is the compiler's to choose."""
    x, random = b.subject(least=1), b.random
    spec = dict(b.inputs).get(x.name)
    if spec is None or spec.stride is not None or spec.offset:
        raise DeadEnd
    shape = [random.randint(1, 5) for _ in range(random.pick(1, 2))]
    return b.call(op, x, shape, [random.randint(0, 4) for _ in shape], random.pick(None, 0, 1, 2))


@makes("rearrange", "cat", 5, uneven=True)
@makes("rearrange", "stack")
def _join(b: Builder, op: str, uneven: bool = False) -> list[Value]:
    x, random = b.subject(ranks=_RANKED), b.random
    dim, parts = random.dim(x.rank), [x]
    for _ in range(random.pick(0, 1, 1, 1, 2, 3)):
        shape = x.shape_with(dim, random.size()) if uneven and random.flag() else x.shape
        parts.append(b.beside(shape, x.dtype, mixed=0.25))
    random.shuffle(parts)
    return b.call(op, parts, dim)


@makes("rearrange", "flip roll", 2)
def _flip(b: Builder, op: str) -> list[Value]:
    x = b.subject(ranks=_RANKED)
    dims = b.random.dims(x.rank)
    return b.call(op, x, *[[b.random.pick(0, 1, -1, 3, -7, 40) for _ in dims]] * takes(op, "shifts"), dims)


@makes("rearrange", "diag_embed", 0.8, ranks=(1, 2))
@makes("rearrange", "tril triu", 0.8, ranks=(2, 3, 4))
def _triangle(b: Builder, op: str, ranks: tuple[int, ...]) -> list[Value]:
    return b.call(op, b.subject(ranks=ranks), b.random.pick(0, 1, -1, 3, -9))


@makes("rearrange", "repeat_interleave.self_int")
def _interleave(b: Builder, op: str) -> list[Value]:
    x = b.subject()
    return b.call(op, x, b.random.pick(1, 2, 3), b.random.pick(None, b.random.dim(x.rank)))


@makes("rearrange", "constant_pad_nd", 3)
def _pad(b: Builder, op: str) -> list[Value]:
    x, random = b.subject(ranks=_RANKED), b.random
    pads = [random.pick(0, 0, 1, 2, 5, -1, -2) for _ in range(2 * random.randint(1, x.rank))]
    return b.call(op, x, pads, random.number(x.dtype, exact=True))


@makes("rearrange", "reflection_pad3d", 0.5, rank=3)
@makes("rearrange", "reflection_pad2d", 0.5, rank=2)
@makes("rearrange", "reflection_pad1d", 0.5, rank=1)
@makes("rearrange", "replication_pad3d", 0.5, rank=3)
@makes("rearrange", "replication_pad2d", 0.5, rank=2)
@makes("rearrange", "replication_pad1d", 0.5, rank=1)
def _mirror(b: Builder, op: str, rank: int) -> list[Value]:
    x = b.subject("fi", (rank + 1, rank + 2), least=2)
    return b.call(op, x, [b.random.pick(0, 1, 1, 2, 3, -1) for _ in range(2 * rank)])


@makes("embed", "slice_scatter select_scatter diagonal_scatter", 2)
def _embed(b: Builder, op: str) -> list[Value]:
    x, random = b.subject(ranks=(2, 3) if takes(op, "offset") else _RANKED, least=1), b.random
    dim = random.dim(x.rank)
    args: tuple[Any, ...] = (random.pick(0, 1, -1), *random.sample(range(x.rank), min(x.rank, 2)))
    if takes(op, "offset"):
        shape = list(x.tensor.diagonal(*args).shape)
    elif takes(op, "index"):
        args = (dim, random.dim(x.shape[dim]))
        shape = list(x.tensor.select(*args).shape)
    else:
        args = (dim, *random.part(x.shape[dim]))
        shape = x.shape_with(dim, len(range(x.shape[dim])[slice(*args[1:])]))
    return b.call(op, x, b.beside(shape, x.dtype, mixed=0.1), *args)
