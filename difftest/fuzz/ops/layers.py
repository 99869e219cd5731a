"""Operators as models call them, which torch takes apart before a compiler sees them."""

from typing import Any

from difftest.fuzz.builder import Builder, DeadEnd, Value
from difftest.fuzz.ops.catalogue import makes, takes


@makes("matmul", "linear", 2)
def _linear(b: Builder, op: str) -> list[Value]:
    x, width = b.subject("f", (1, 2, 3)), b.random.size(1)
    bias = b.new([width], x.dtype) if b.random.chance(0.7) else None
    return b.call(op, x, b.new([width, x.shape[-1]], x.dtype), bias)


@makes("matmul", "matmul", 2)
def _matmul(b: Builder, op: str) -> list[Value]:
    x, random = b.subject("fi", (1, 2, 3, 4)), b.random
    batch = [random.pick(1, size, size) for size in x.shape[random.randint(0, 2) : -2]]
    shape = x.shape[-1:] if random.chance(0.2) else [*batch, x.shape[-1], random.size()]
    return b.call(op, x, b.beside(shape, x.dtype))


@makes("matmul", "dot outer addr", 0.5)
def _of_vectors(b: Builder, op: str) -> list[Value]:
    x, random = b.subject("fi", [1]), b.random
    other = b.beside(x.shape if takes(op, "tensor") else [random.size()], x.dtype)
    if not takes(op, "beta"):
        return b.call(op, x, other)
    scales = {name: random.pick(0, 1, 2, -3) for name in ("beta", "alpha") if random.flag()}
    return b.call(op, b.beside([*x.shape, *other.shape], x.dtype, broadcast=True), x, other, **scales)


@makes("network", "scaled_dot_product_attention")
def _attention(b: Builder, op: str) -> list[Value]:
    query, random = b.subject("f", (3, 4), least=1), b.random
    shape = query.shape_with(-2, random.pick(query.shape[-2], random.size(1)))
    key, value = (b.beside(shape, query.dtype) for _ in range(2))
    keywords: dict[str, Any] = {"scale": random.pick(1.0, 0.3, -0.5)} if random.chance(0.3) else {}
    if random.chance(0.3):
        keywords["is_causal"] = True
    elif random.flag():
        keywords["attn_mask"] = b.new([query.shape[-2], shape[-2]], random.pick("b8", query.dtype))
    return b.call(op, query, key, value, **keywords)


@makes("network", "rms_norm layer_norm", 0.7)
def _norm(b: Builder, op: str) -> list[Value]:
    x, random = b.subject("f", (1, 2, 3), least=1), b.random
    shape = x.shape[-random.randint(1, x.rank) :]
    return b.call(op, x, shape, b.new(shape, x.dtype) if random.flag() else None, eps=random.pick(1e-5, 1e-6, 0.1))


@makes("network", "group_norm", 0.7)
def _group_norm(b: Builder, op: str) -> list[Value]:
    x, random = b.subject("f", (3, 4), least=2), b.random
    groups = random.choice([n for n in (1, 2, 3, x.shape[1]) if x.shape[1] % n == 0])
    return b.call(op, x, groups, *(b.new(x.shape[1:2], x.dtype, plain=1) for _ in range(2 * random.flag())))


@makes("network", "prelu", 0.5)
def _prelu(b: Builder, op: str) -> list[Value]:
    x = b.subject("f", (2, 3, 4), least=1)
    return b.call(op, x, b.new([b.random.pick(1, x.shape[1])], x.dtype))


@makes("network", "glu", 0.5)
def _glu(b: Builder, op: str) -> list[Value]:
    x = b.subject("f", (1, 2, 3), least=2)
    if not (even := [dim for dim, size in enumerate(x.shape) if size % 2 == 0]):
        raise DeadEnd
    return b.call(op, x, b.random.choice(even))


@makes("reduction", "cosine_similarity", 0.4)
def _similarity(b: Builder, op: str) -> list[Value]:
    x = b.subject("f", (1, 2, 3), least=1)
    return b.call(op, x, b.beside(x.shape, x.dtype, broadcast=True), b.random.dim(x.rank))


@makes("reduction", "trace", 0.3)
def _trace(b: Builder, op: str) -> list[Value]:
    return b.call(op, b.subject("fi", [2]))


@makes("rearrange", "pixel_shuffle pixel_unshuffle channel_shuffle", 0.4)
def _shuffle(b: Builder, op: str) -> list[Value]:
    random = b.random
    shape = [random.pick(1, 2), random.pick(4, 8, 36), random.pick(2, 4, 6), random.pick(2, 6, 18)]
    return b.call(op, b.focus or b.new(shape, random.dtype()), random.pick(1, 2, 2, 3))


@makes("rearrange", "rot90", 0.4)
def _rotate(b: Builder, op: str) -> list[Value]:
    x = b.subject(ranks=(2, 3))
    return b.call(op, x, b.random.randint(-2, 4), b.random.sample(range(x.rank), 2))


@makes("rearrange", "diff", 0.4)
def _difference(b: Builder, op: str) -> list[Value]:
    x = b.subject(ranks=(1, 2, 3), least=2)
    return b.call(op, x, b.random.pick(1, 1, 2), b.random.dim(x.rank))


@makes("gather", "take", 0.5)
def _take(b: Builder, op: str) -> list[Value]:
    return b.call(op, b.subject(least=1), b.index(b.random.shape(b.random.pick(1, 2), 1)))
