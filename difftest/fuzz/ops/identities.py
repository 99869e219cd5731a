"""Calls whose result equals their operand. Some give a copy of it, and some the operand itself."""

from collections.abc import Callable

from difftest.fuzz.builder import Builder, Value
from difftest.fuzz.ops.catalogue import CATALOGUE, Entry
from difftest.program import Symbol


def _neutral(b: Builder, x: Value, number: int) -> object:
    """As a number, or as a tensor that the graph makes."""
    if b.random.chance(0.4):
        return float(number) if x.kind == "f" and b.random.flag() else number
    if b.random.flag():
        return b.call("full_like", x, number)[0]
    return b.call("ones_like" if number else "zeros_like", x)[0]


_ARGUMENTS: dict[str, Callable[[Builder, Value], list[object]]] = {
    "mul.Tensor": lambda b, x: [x, _neutral(b, x, 1)],
    "div.Tensor": lambda b, x: [x, _neutral(b, x, 1)],
    "add.Tensor": lambda b, x: [x, _neutral(b, x, 0)],
    "sub.Tensor": lambda b, x: [x, _neutral(b, x, 0)],
    "pow.Tensor_Scalar": lambda b, x: [x, 1],
    "clone": lambda b, x: [x],
    "contiguous": lambda b, x: [x],
    "positive": lambda b, x: [x],
    "to.dtype": lambda b, x: [x, Symbol(x.dtype), False, b.random.flag()],
    "type_as": lambda b, x: [x, x],
    "dropout": lambda b, x: [x, *b.random.pick((0.0, True), (0.3, False))],
    "feature_dropout": lambda b, x: [x, 0.3, False],
    "alpha_dropout": lambda b, x: [x, 0.3, False],
    "cat": lambda b, x: [[x]],
    "repeat": lambda b, x: [x, [1] * x.rank],
    "roll": lambda b, x: [x, [0]],
    "constant_pad_nd": lambda b, x: [x, [0, 0]],
    "slice.Tensor": lambda b, x: [x, 0, 0, 2**63 - 1],
    "slice_scatter": lambda b, x: [b.beside(x.shape, x.dtype), x],
    "expand": lambda b, x: [x, x.shape],
    "flatten.using_ints": lambda b, x: [x, 0, 0],
}


def _identity(b: Builder, op: str) -> list[Value]:
    return b.call(op, *_ARGUMENTS[op](b, b.subject()))


# Most of these operators have an ordinary entry too, under their own name.
CATALOGUE.update({f"{op} as an identity": Entry(op, "identity", _identity, 1) for op in _ARGUMENTS})
