"""Elementwise operators, casts, and constants made in the graph."""

from typing import Any

from difftest.fuzz.builder import Builder, DeadEnd, Value
from difftest.fuzz.choices import kind
from difftest.fuzz.ops.catalogue import makes, takes, takes_tensor
from difftest.program import Symbol


@makes("pointwise", "abs neg sign relu floor ceil round trunc square logical_not isnan isinf signbit clone", 1.5)
@makes("pointwise", "sgn frac reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sigmoid tanh erf isfinite", 0.7)
@makes("pointwise", "sin cos tan asin acos atan sinh cosh asinh acosh atanh erfc erfinv lgamma sinc deg2rad", 0.4)
@makes("pointwise", "log_sigmoid selu digamma i0 special_erfcx special_entr special_ndtr special_i0e angle", 0.3)
@makes("pointwise", "silu mish hardsigmoid hardswish relu6 isposinf isneginf logit bitwise_not", 0.6)
def _unary(b: Builder, op: str) -> list[Value]:
    return b.call(op, b.subject())


@makes("pointwise", "mul.Tensor maximum minimum", 3)
@makes("pointwise", "eq.Tensor ne.Tensor lt.Tensor le.Tensor gt.Tensor ge.Tensor fmax fmin")
@makes("pointwise", "logical_and logical_or logical_xor bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor")
@makes("pointwise", "logaddexp2 special_xlog1py isclose true_divide.Tensor", 0.3)
@makes("pointwise", "atan2 hypot copysign.Tensor logaddexp xlogy.Tensor heaviside ldexp.Tensor", 0.6)
def _binary(b: Builder, op: str) -> list[Value]:
    x = b.subject()
    operands = [x, b.beside(x.shape, x.dtype, broadcast=True, mixed=0.3)]
    return b.call(op, *(operands if b.in_place or b.random.chance(0.7) else reversed(operands)))


@makes("pointwise", "atan2.out", 0.3)
def _into(b: Builder, op: str) -> list[Value]:
    x = b.subject("f")
    return b.call(op, x, b.beside(x.shape, x.dtype), out=b.new(x.shape, x.dtype))


@makes("pointwise", "add.Tensor sub.Tensor", 4, numbers=0.3)
@makes("pointwise", "add.Scalar sub.Scalar rsub.Scalar rsub.Tensor")
def _add(b: Builder, op: str, numbers: float = 0) -> list[Value]:
    x, random = b.subject(), b.random
    is_number = not takes_tensor(op, "other") or (numbers and random.chance(numbers))
    other = random.number(x.dtype) if is_number else b.beside(x.shape, x.dtype, broadcast=True, mixed=0.3)
    return b.call(op, x, other, **({"alpha": random.number(x.dtype)} if random.chance(0.25) else {}))


@makes("pointwise", "mul.Scalar", 3)
@makes("pointwise", "eq.Scalar ne.Scalar lt.Scalar le.Scalar gt.Scalar ge.Scalar clamp_min clamp_max")
@makes("pointwise", "bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar copysign.Scalar", 0.6)
def _with_number(b: Builder, op: str) -> list[Value]:
    x = b.subject()
    return b.call(op, x, b.random.number(x.dtype))


@makes("pointwise", "div.Tensor div.Tensor_mode remainder.Tensor fmod.Tensor floor_divide", 1.5)
@makes("pointwise", "div.Scalar div.Scalar_mode remainder.Scalar fmod.Scalar", 1.5)
def _divide(b: Builder, op: str) -> list[Value]:
    x, random = b.subject("fi"), b.random
    other: Any = random.divisor(x.dtype)
    if takes_tensor(op, "other") and x.kind == "f":
        other = b.beside(x.shape, x.dtype, broadcast=True)
    elif takes_tensor(op, "other"):
        other = b.new(
            random.pick(x.shape, x.shape, x.shape[-1:], ()), random.pick(x.dtype, random.dtype("fi")), reserved=True
        )
    return b.call(
        op, x, other, **({"rounding_mode": random.pick("floor", "trunc")} if takes(op, "rounding_mode") else {})
    )


@makes("pointwise", "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", 1.5)
def _power(b: Builder, op: str) -> list[Value]:
    random = b.random
    if not takes_tensor(op, "self"):
        return b.call(op, random.pick(2, 2.0, 1, 0, 0.5, 10, -2.0), b.subject("f"))
    x = b.subject("fi")
    if takes_tensor(op, "exponent"):
        return b.call(op, x, b.new(x.shape, random.pick(x.dtype, random.dtype("fi")), reserved=True))
    return b.call(op, x, random.pick(0, 0.0, 1, 1.0, 2, 2.0, 3, 5, 0.5, -0.5, -1, -1.0, -2, 1.5, 33))


@makes("pointwise", "bitwise_left_shift.Tensor bitwise_right_shift.Tensor __lshift__.Scalar __rshift__.Scalar", 0.7)
def _shift(b: Builder, op: str) -> list[Value]:
    x = b.subject("i")
    return b.call(op, x, b.new(x.shape, x.dtype, reserved=True) if takes_tensor(op, "other") else b.random.randrange(8))


@makes("pointwise", "clamp hardtanh clamp.Tensor", 1.5)
def _clamp(b: Builder, op: str) -> list[Value]:
    x, random = b.subject("fi"), b.random
    needs_range = takes(op, "min_val")
    ends: list[Any] = [random.number(x.dtype) for _ in range(2)]
    if takes_tensor(op, "min"):
        ends = [b.beside(x.shape, x.dtype, broadcast=True, mixed=0.15) for _ in range(2)]
    elif needs_range or random.chance(0.8):
        ends.sort()
    if not needs_range and random.chance(0.4):
        ends[random.randrange(2)] = None
    return b.call(op, x, *ends)


@makes("pointwise", "where.self", 3)
def _where(b: Builder, op: str) -> list[Value]:
    x = b.subject()
    if x.dtype == "b8":
        first = b.beside(x.shape, b.random.dtype(), broadcast=True)
        return b.call(op, x, first, b.beside(x.shape, first.dtype, broadcast=True, mixed=0.3))
    mask = b.beside(x.shape, "b8", broadcast=True)
    return b.call(op, mask, x, b.beside(x.shape, x.dtype, broadcast=True, mixed=0.3))


@makes("pointwise", "masked_fill.Scalar", 3)
def _masked_fill(b: Builder, op: str) -> list[Value]:
    x = b.subject()
    return b.call(op, x, b.beside(x.shape, "b8", broadcast=True), b.random.number(x.dtype, exact=True))


@makes("pointwise", "lerp.Tensor", 0.7)
@makes("pointwise", "lerp.Scalar", 0.7, tensors=1)
@makes("pointwise", "addcdiv", 0.7)
@makes("pointwise", "addcmul", 0.7, kinds="fi")
def _ternary(b: Builder, op: str, kinds: str = "f", tensors: int = 2) -> list[Value]:
    x = b.subject(kinds)
    others = [b.beside(x.shape, x.dtype, broadcast=True) for _ in range(tensors)]
    number = b.random.number(x.dtype, exact=True)
    return b.call(op, x, *others, *[number] * (2 - tensors), **({"value": number} if takes(op, "value") else {}))


@makes("pointwise", "round.decimals", 0.7, keyword=("decimals", 0, 1, -1))
@makes("pointwise", "nan_to_num", 0.7)
@makes("pointwise", "threshold", 0.7, kinds="fi")
@makes("pointwise", "elu celu leaky_relu softplus softshrink hardshrink", 0.7)
@makes("pointwise", "gelu", 0.7, keyword=("approximate", "none", "tanh"))
def _activation(b: Builder, op: str, kinds: str = "f", keyword: tuple[Any, ...] = ()) -> list[Value]:
    """`keyword` is the name of the operator's one setting, and its values."""
    x, pick = b.subject(kinds), b.random.pick
    if keyword:
        return b.call(op, x, **{keyword[0]: pick(*keyword[1:])})
    args: dict[str, list[Any]] = {
        "elu": [pick(1, 0.0, 2.5, -1.0), pick(1, 2.0), pick(1, 0.5, -1.0)],
        "celu": [pick(1.0, 0.5, -2.0)],
        "leaky_relu": [pick(0.01, 0, 0.0, 1.0, 2.5, -0.5)],
        "softplus": [pick(1, 2.0, -1.0, 0.5), pick(20, 1, 0.0)],
        "threshold": [b.random.number(x.dtype, exact=True), b.random.number(x.dtype, exact=True)],
        "nan_to_num": [pick(None, 0.0, 2.0), pick(None, 5.0), pick(None, -5.0)],
    }
    return b.call(op, x, *args.get(op, [pick(0.5, 0, 0.1, 2.0)]))


@makes("cast", "_to_copy", 8)
def _cast(b: Builder, op: str) -> list[Value]:
    return b.call(op, b.subject(), dtype=Symbol(b.random.dtype()))


@makes("cast", "view.dtype")
def _reinterpret(b: Builder, op: str) -> list[Value]:
    """Only to integers: the bits of a NaN, and of a bool other than 0 and 1, are not kept by every copy."""
    x = b.subject("i")
    return b.call(op, x, Symbol(b.random.dtype("i")))


@makes("cast", "copy", 2)
def _copy(b: Builder, op: str) -> list[Value]:
    x = b.subject()
    return b.call(op, x, b.beside(x.shape, x.dtype, broadcast=True, mixed=0.4))


@makes("fill", "fill.Scalar zero", 2)
def _fill(b: Builder, op: str) -> list[Value]:
    x = b.subject()
    return b.call(op, x, *[b.random.number(x.dtype, exact=True)] * takes(op, "value"))


@makes("constant", "full_like ones_like zeros_like", 1.5)
def _like(b: Builder, op: str) -> list[Value]:
    x, random = b.subject(), b.random
    dtype = random.dtype() if random.chance(0.3) else None
    value = [random.number(dtype or x.dtype, exact=True)] * takes(op, "fill_value")
    return b.call(op, x, *value, **({"dtype": Symbol(dtype)} if dtype else {}))


@makes("constant", "full ones zeros scalar_tensor", 1.5)
@makes("constant", "eye.m linspace", 0.7)
@makes("constant", "arange.start_step", 5)
def _constant(b: Builder, op: str) -> list[Value]:
    random = b.random
    dtype = b.focus.dtype if b.focus and random.chance(0.7) else random.dtype()
    shape = b.focus.shape if b.focus else random.shape()
    length, value = shape[-1] if shape else random.size(), random.number(dtype, exact=True)
    special: dict[str, list[Any]] = {"full": [shape, value], "scalar_tensor": [value], "eye.m": [random.size(), length]}
    args = special.get(op, [shape])
    if takes(op, "step"):
        dtype = random.pick(dtype, "i64")
        start, step = (0, 1) if random.flag() else (random.pick(0, 1, -3, -20, 100), random.pick(1, 2, -1, -3, 7))
        if kind(dtype) == "f" and random.flag():
            args = [start / 2, (start + step * length) / 2, step / 2]
        else:
            args = [start, start + step * length, step]
        # Values that the dtype cannot hold are undefined, or depend on how the steps are added up.
        limit = {"u8": 255, "i8": 127, "bf16": 128, "f16": 1024, "i16": 2**15 - 1}.get(dtype, 2**23)
        if max(map(abs, args)) > limit or (dtype == "u8" and min(args) < 0):
            raise DeadEnd
    elif takes(op, "steps"):
        dtype, args = random.dtype("f"), [random.pick(0, -1.0, 2.5), random.pick(1, 0.0, 10.0), length]
    return b.call(op, *args, dtype=Symbol(dtype))


# Nothing computed from these could be checked.
@makes("alone", "rand randn randperm empty.memory_format empty_strided", 0.3)
def _unpredictable(b: Builder, op: str) -> list[Value]:
    if not takes(op, "size"):
        return b.call(op, b.random.size())
    spec = b.random.laid_out(b.random.shape(), b.random.dtype("f"))
    return b.call(op, spec.shape, *[spec.strides] * takes(op, "stride"), dtype=Symbol(spec.dtype))


@makes("alone", "native_dropout", 0.3)
def _dropout(b: Builder, op: str) -> list[Value]:
    return b.call(op, b.subject("f"), b.random.pick(0.0, 0.1, 0.5, 1.0), b.random.pick(True, True, False))


@makes("alone", "_local_scalar_dense", 0.2)
def _item(b: Builder, op: str) -> list[Value]:
    return b.call(op, b.subject(ranks=[0]))
