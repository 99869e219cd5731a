"""What a program is made of."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from difftest.program.nans import float_text


class DType(NamedTuple):
    torch_name: str
    size: int
    kind: Literal["float", "complex", "int", "bool"]
    since: int = 1
    """The first format of `.prog` files that has it."""


DTYPES = {
    "f16": DType("float16", 2, "float"),
    "bf16": DType("bfloat16", 2, "float"),
    "f32": DType("float32", 4, "float"),
    "f64": DType("float64", 8, "float"),
    "f8e4m3fn": DType("float8_e4m3fn", 1, "float", since=3),
    "f8e5m2": DType("float8_e5m2", 1, "float", since=3),
    "c32": DType("complex32", 4, "complex"),
    "c64": DType("complex64", 8, "complex"),
    "c128": DType("complex128", 16, "complex"),
    "i8": DType("int8", 1, "int"),
    "i16": DType("int16", 2, "int"),
    "i32": DType("int32", 4, "int"),
    "i64": DType("int64", 8, "int"),
    "u8": DType("uint8", 1, "int"),
    "u16": DType("uint16", 2, "int", since=3),
    "u32": DType("uint32", 4, "int", since=3),
    "u64": DType("uint64", 8, "int", since=3),
    "b8": DType("bool", 1, "bool"),
}
INT_RANGES = (
    {"b8": (0, 1)}
    | {f"u{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)}
    | {f"i{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)}
)
"""The least and the largest value of each dtype that holds whole numbers."""


@dataclass(frozen=True, slots=True)
class Ref:
    """A use of an input or of an earlier call's result."""

    name: str


@dataclass(frozen=True, slots=True)
class Symbol:
    """A dtype by its short name (`f16`), or a layout or memory format (`torch.strided`)."""

    name: str


Mode: TypeAlias = Literal["eval", "train"]
MODES: tuple[Mode, ...] = ("eval", "train")
AUTOCAST_DTYPES = ("bf16", "f16")
Scalar: TypeAlias = bool | int | float | complex
# Lists are held as tuples. Python finds 0, 0.0 and False equal and ATen does not: compare programs by their text.
Value: TypeAlias = "Scalar | str | Ref | Symbol | tuple[Value, ...] | None"


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


@dataclass(frozen=True, slots=True)
class Stored:
    """Values that a safetensors file holds under their digest. Where the file lies is no part of a case's id."""

    digest: str
    file: str | None = None


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """An input. `stride` is None for row-major order. Without `values` or `data`, difftest draws the values."""

    shape: tuple[int, ...]
    dtype: str
    stride: tuple[int, ...] | None = None
    offset: int = 0
    values: tuple[Scalar, ...] | None = None
    data: Stored | None = None
    grad: bool = False
    """In `train` mode, its gradient is wanted."""
    constant: bool = False
    """It has the same values in every call, so a compiler may fold it."""
    shares: str | None = None
    """The earlier input in whose storage it lies."""

    @property
    def is_drawn(self) -> bool:
        return self.values is None and self.data is None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        return dense_strides(self.shape) if self.stride is None else self.stride

    @property
    def span(self) -> int:
        """The elements of storage that the tensor needs, offset and gaps included."""
        if self.stride is None or self.numel == 0:
            return self.offset + self.numel
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))

    @property
    def nbytes(self) -> int:
        """The larger of the tensor's storage and a dense copy of it."""
        return max(self.span, self.numel) * DTYPES[self.dtype].size


@dataclass(frozen=True, slots=True)
class Call:
    """One operator overload, such as `aten.add.Tensor`. `target` is no name, one name, or names to unpack into."""

    op: str
    args: tuple[Value, ...] = ()
    kwargs: tuple[tuple[str, Value], ...] = ()
    target: str | tuple[str, ...] | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The names that the call binds."""
        return (self.target,) if isinstance(self.target, str) else self.target or ()

    @property
    def uses(self) -> tuple[str, ...]:
        """The names that the call reads, in order, with repeats."""
        return tuple(refs_in((self.args, tuple(value for _, value in self.kwargs))))

    @property
    def leaves(self) -> list[Any]:
        """The arguments, with their lists spread out."""
        found: list[Any] = []
        self.map_leaves(found.append)
        return found

    def with_leaves(self, leaves: Iterable[Any]) -> "Call":
        remaining = iter(leaves)
        return self.map_leaves(lambda _: next(remaining))

    def map_leaves(self, change: Callable[[Any], Any]) -> "Call":
        """`change` sees the leaves in the order of `uses`."""
        args = map_leaves(self.args, change)
        kwargs = tuple((key, map_leaves(value, change)) for key, value in self.kwargs)
        return Call(self.op, args, kwargs, self.target)


# The arguments in which a later call of a program differs from the first, by name.
Changes: TypeAlias = tuple[tuple[str, TensorSpec | Scalar], ...]


@dataclass(frozen=True, slots=True)
class Program:
    """A case: the operator calls that are compiled, a mode, and the arguments that the compiled program is given.

    Every name is bound once. A trace row is a program of one operator call, with no name.
    """

    inputs: tuple[tuple[str, TensorSpec], ...]
    calls: tuple[Call, ...]
    outputs: tuple[str, ...]
    name: str | None = None
    numbers: tuple[tuple[str, Scalar], ...] = ()
    """Arguments that are Python numbers. They follow the inputs."""
    later: tuple[Changes, ...] = ()
    """Further calls of the one compilation."""
    mode: Mode = "eval"
    autocast: str | None = None
    """The dtype of `torch.autocast`, if the forward pass is called under it."""

    @property
    def times_called(self) -> int:
        return 1 + len(self.later)

    @property
    def gradients(self) -> tuple[int, ...]:
        """The positions of the inputs whose gradients are results."""
        return tuple(n for n, (_, spec) in enumerate(self.inputs) if spec.grad and self.mode == "train")

    @property
    def dtypes(self) -> set[str]:
        """Those of its inputs, and those among its calls' arguments."""
        symbols = {leaf.name for call in self.calls for leaf in call.leaves if isinstance(leaf, Symbol)}
        return {spec.dtype for _, spec in self.inputs} | (symbols & DTYPES.keys())

    def at(self, call: int) -> "Program":
        """The program as that call alone, counted from 0."""
        changes: dict[str, Any] = dict(self.later[call - 1]) if call else {}
        inputs = tuple(
            (name, replace(changes[name], dtype=spec.dtype, grad=spec.grad) if name in changes else spec)
            for name, spec in self.inputs
        )
        numbers = tuple((name, changes.get(name, number)) for name, number in self.numbers)
        return replace(self, inputs=inputs, numbers=numbers, later=())

    def followed_by(self, others: Sequence["Program"]) -> "Program":
        """The program with further calls, which take the arguments of these others."""
        first = {name: _exactly(value) for name, value in (*self.inputs, *self.numbers)}
        later = [tuple((name, v) for name, v in (*p.inputs, *p.numbers) if _exactly(v) != first[name]) for p in others]
        return replace(self, later=(*self.later, *later))

    def inlined(self, names: Collection[str] | None = None) -> "Program":
        """For a program that is called once: these numbers, or all, written into the calls that use them."""
        values = {name: number for name, number in self.numbers if names is None or name in names}
        if not values:
            return self
        calls = [c.map_leaves(lambda v: values.get(v.name, v) if isinstance(v, Ref) else v) for c in self.calls]
        return replace(self, calls=tuple(calls), numbers=tuple(each for each in self.numbers if each[0] not in values))

    def with_input(self, name: str, spec: TensorSpec) -> "Program":
        return replace(self, inputs=tuple((each, spec if each == name else old) for each, old in self.inputs))

    def with_data_in(self, file: str | None) -> "Program":
        """The program with its stored values, if it has any, looked for in that file."""
        if all(spec.data is None for _, spec in self.inputs):
            return self
        inputs = [
            (name, replace(spec, data=spec.data and Stored(spec.data.digest, file))) for name, spec in self.inputs
        ]
        return replace(self, inputs=tuple(inputs))

    def fresh_name(self, stem: str) -> str:
        """A name that the program does not bind yet."""
        taken = {name for name, _ in (*self.inputs, *self.numbers)} | {
            name for call in self.calls for name in call.names
        }
        return next(name for n in range(len(taken) + 1) if (name := f"{stem}{n or ''}") not in taken)


def _exactly(value: TensorSpec | Scalar) -> tuple[str, list[str]]:
    """`repr` tells 0 from 0.0, but no NaN from another."""
    numbers = (value.values or ()) if isinstance(value, TensorSpec) else (value,)
    return repr(value), [float_text(part) for each in numbers if each != each for part in (each.real, each.imag)]


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is tuple:
        return tuple([map_leaves(item, change) for item in value])
    return change(value)


def refs_in(value: Value) -> Iterator[str]:
    if isinstance(value, Ref):
        yield value.name
    elif isinstance(value, tuple):
        for item in value:
            yield from refs_in(item)
