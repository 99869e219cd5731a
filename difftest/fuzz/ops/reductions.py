"""Reductions, arg-reductions, scans and sorts."""

from typing import Any

from difftest.fuzz.builder import Builder, Value
from difftest.fuzz.ops.catalogue import makes, takes
from difftest.program import Symbol


def _widened(b: Builder, x: Value, kinds: str = "fi") -> dict[str, Any]:
    """Sometimes a `dtype` argument. None that would cast floats to integers, which is undefined out of range."""
    return {"dtype": Symbol(b.random.dtype("f" if x.kind == "f" else kinds))} if b.random.chance(0.25) else {}


@makes("reduction", "amax amin", 3)
@makes("reduction", "sum.dim_IntList", 3, kinds="fi")
@makes("reduction", "nansum", 1.2, kinds="fi")
@makes("reduction", "any.dims all.dims logsumexp", 1.2)
@makes("reduction", "mean.dim", 1.2, kinds="f")
@makes("reduction", "nanmean", 0.4, kinds="f")
def _over_dims(b: Builder, op: str, kinds: str = "") -> list[Value]:
    x = b.subject()
    keywords = _widened(b, x, kinds) if kinds else {}
    return b.call(op, x, b.random.dims(x.rank), b.random.flag(), **keywords)


@makes("reduction", "max min any all count_nonzero", 0.8)
@makes("reduction", "prod", 0.8, kinds="fi")
@makes("reduction", "mean", 0.8, kinds="f")
@makes("reduction", "sum", 0.8, kinds="fi")
def _over_all(b: Builder, op: str, kinds: str = "") -> list[Value]:
    x = b.subject()
    return b.call(op, x, **(_widened(b, x, kinds) if kinds else {}))


@makes("reduction", "prod.dim_int any.dim all.dim")
@makes("arg-reduction", "max.dim min.dim", 2)
@makes("arg-reduction", "median.dim", 0.3)
def _over_dim(b: Builder, op: str) -> list[Value]:
    x = b.subject()
    return b.call(op, x, b.random.dim(x.rank), b.random.flag())


@makes("reduction", "aminmax")
@makes("arg-reduction", "argmax argmin", 4)
def _over_dim_or_all(b: Builder, op: str) -> list[Value]:
    x = b.subject()
    return b.call(op, x, dim=None if b.random.chance(0.4) else b.random.dim(x.rank), keepdim=b.random.flag())


@makes("reduction", "var.correction std.correction var_mean.correction std_mean.correction var.dim")
def _variance(b: Builder, op: str) -> list[Value]:
    x, random = b.subject("f"), b.random
    if takes(op, "unbiased"):
        return b.call(op, x, random.dims(x.rank), random.flag(), random.flag())
    correction = random.pick(None, 0, 1, 0.0, 2, 0.5, 9)
    return b.call(op, x, random.pick(random.dims(x.rank), None), correction=correction, keepdim=random.flag())


@makes("reduction", "linalg_vector_norm", 1.5)
def _norm(b: Builder, op: str) -> list[Value]:
    x, random = b.subject("f"), b.random
    order = random.pick(2, 2.0, 1, 0, 0.0, 3, -1, 0.5, float("inf"), float("-inf"))
    return b.call(op, x, order, random.pick(random.dims(x.rank), None), random.flag())


@makes("reduction", "_softmax _log_softmax", 1.5)
def _softmax(b: Builder, op: str) -> list[Value]:
    x = b.subject("f")
    return b.call(op, x, b.random.dim(x.rank), False)


@makes("scan", "cumsum", 4)
@makes("scan", "cumprod logcumsumexp cummax cummin", 0.7)
def _scan(b: Builder, op: str) -> list[Value]:
    x = b.subject()
    return b.call(op, x, b.random.dim(x.rank), **(_widened(b, x) if takes(op, "dtype") else {}))


@makes("scan", "sort sort.stable topk")
def _sort(b: Builder, op: str) -> list[Value]:
    x, random = b.subject(), b.random
    dim = random.dim(x.rank)
    if takes(op, "k"):
        return b.call(op, x, random.pick(min(1, x.extent(dim)), random.randint(0, x.extent(dim))), dim, random.flag())
    return b.call(op, x, dim=dim, descending=random.flag(), **({"stable": True} if takes(op, "stable") else {}))
