"""Growing a program call by call, running each in eager so that only valid ones stay."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from difftest.aten import SHORT_NAMES, bind, flatten, resolve
from difftest.aten.interpret import arguments, tensors_in, written_tensors
from difftest.fuzz.choices import Choices, kind
from difftest.fuzz.orders import MOST_CALLS
from difftest.inputs.tensors import allocate, overlaps
from difftest.program import Call, Program, Ref, TensorSpec

MOST_ELEMENTS = 2**19
_CPU = torch.device("cpu")


class DeadEnd(Exception):
    """This choice leads to no valid program. Another may."""


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    tensor: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def rank(self) -> int:
        return self.tensor.dim()

    @property
    def dtype(self) -> str:
        return SHORT_NAMES[self.tensor.dtype]

    @property
    def kind(self) -> str:
        return kind(self.dtype)

    def extent(self, dim: int) -> int:
        return self.shape[dim] if self.rank else 1

    def shape_with(self, dim: int, size: int) -> list[int]:
        return [size if at == dim % self.rank else old for at, old in enumerate(self.shape)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _shares_elements(tensor: Tensor) -> bool:
    return any(step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)) or overlaps(
        tensor
    )


class Builder:
    def __init__(self, random: Choices, about_to_run: Callable[[Program], None]) -> None:
        self.random, self._about_to_run = random, about_to_run
        self.inputs: list[tuple[str, TensorSpec]] = []
        self.calls: list[Call] = []
        self.pool: list[Value] = []
        """What later calls may use. Indices and divisors, whose values must stay valid, are not among them."""
        self.focus: Value | None = None
        """What the next call must take, if anything."""
        self.in_place = False
        """Whether the next call is to be its operator's in-place form."""
        self._tensors: dict[str, Any] = {}
        self._maybe_shared: set[int] = set()
        """The storages on both sides of a call such as `reshape`, which is a view or a copy as the strides fall out."""

    @contextlib.contextmanager
    def or_nothing(self) -> Iterator[None]:
        """Take back whatever the block added, if it meets a dead end."""
        lists: Sequence[list[Any]] = (self.inputs, self.calls, self.pool)
        lengths = [len(each) for each in lists]
        try:
            yield
        except DeadEnd:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]

    def _fresh(self, stem: str) -> str:
        return next(name for n in range(len(self._tensors) + 1) if (name := f"{stem}{n}") not in self._tensors)

    def declare(
        self, spec: TensorSpec, *, reserved: bool = False, tensor: Tensor | None = None, name: str = ""
    ) -> Value:
        if max(spec.span, spec.numel) > MOST_ELEMENTS:
            raise DeadEnd
        if tensor is None:
            tensor = allocate({"": spec})[""]
            tensor.as_strided((spec.span,), (1,), 0).fill_(1)
        value = Value(name or self._fresh("x"), tensor)
        self._tensors[value.name] = tensor
        self.inputs.append((value.name, spec))
        self.pool += [] if reserved else [value]
        return value

    def new(self, shape: Sequence[int], dtype: str, *, reserved: bool = False, plain: float = 0.55) -> Value:
        return self.declare(self.random.laid_out(shape, dtype, plain), reserved=reserved)

    def index(self, shape: Sequence[int], dtype: str = "i64", *, distinct: bool = False) -> Value:
        """An input whose values the operator's input rule will choose."""
        value = self.new(shape, dtype, reserved=True, plain=1 if distinct else 0.8)
        value.tensor.as_strided((self.inputs[-1][1].span,), (1,), 0).zero_()
        return value

    def subject(self, kinds: str = "fib", ranks: Sequence[int] | None = None, least: int = 0) -> Value:
        """The call's main operand: the focus, or else a new input."""
        if self.focus is None:
            rank = None if ranks is None else self.random.choice(ranks)
            return self.new(self.random.shape(rank, least), self.random.dtype(kinds))
        value = self.focus
        if (
            value.kind not in kinds
            or (ranks is not None and value.rank not in ranks)
            or min(value.shape, default=1) < least
        ):
            raise DeadEnd
        return value

    def beside(self, shape: Sequence[int], dtype: str, *, broadcast: bool = False, mixed: float = 0.0) -> Value:
        """A further operand: a value that is there already, or a new input."""
        random, shape = self.random, tuple(shape)
        dtype = random.dtype() if random.chance(mixed) else dtype
        alike = [value for value in self.pool if value.shape == shape and (value.dtype == dtype or mixed)]
        if alike and random.chance(0.3):
            return random.choice(alike)
        if broadcast and random.chance(0.35):
            shape = tuple(1 if random.chance(0.4) else size for size in shape[random.randint(0, len(shape)) :])
        return self.new(shape, dtype)

    def call(self, op: str, *args: Any, **kwargs: Any) -> list[Value]:
        """`op` is `NAME.OVERLOAD`, or a name alone for its default overload. Returns the results."""
        if len(self.calls) >= MOST_CALLS:
            raise DeadEnd
        name, _, overload = op.partition(".")
        if self.in_place:
            name, self.in_place = f"{name}_", False
        keywords = tuple((key, _notation(value)) for key, value in kwargs.items())
        return self.add(Call(f"aten.{name}.{overload or 'default'}", _notation(args), keywords))

    def add(self, call: Call) -> list[Value]:
        """A call that has no target gets names for its results."""
        try:
            op = resolve(call.op)
            args, kwargs = arguments(call, self._tensors, _CPU)
            targets = self._targets(op, bind(op, args, kwargs))
            self._about_to_run(Program(tuple(self.inputs), (*self.calls, call), ()))
            result = op(*args, **kwargs)
            if op is torch.ops.aten._reshape_alias.default and not result.is_set_to(args[0].reshape(result.shape)):
                raise DeadEnd  # its caller vouches for the sizes and strides
        except (RuntimeError, ValueError, IndexError, TypeError, OverflowError):
            raise DeadEnd from None
        parts = flatten(result)
        if len(parts) > 8 or any(t.numel() > MOST_ELEMENTS or t.dtype not in SHORT_NAMES for t in tensors_in(result)):
            raise DeadEnd
        if call.target is None and targets and parts[0] is targets[0]:
            self.calls.append(call)
            return [value for value in self.pool if value.tensor is targets[0]]
        if op.is_view and op._can_decompose() and _storage(args[0]) not in map(_storage, self._declared()):
            self._maybe_shared.update(map(_storage, [args[0], *tensors_in(result)]))
        is_tuple = isinstance(result, tuple | list)
        if call.target is None:
            names = []
            for part in parts:
                names.append(self._fresh("v"))
                self._tensors[names[-1]] = part
            call = replace(call, target=tuple(names) if is_tuple else names[0])
        self._tensors |= zip(call.names, parts if isinstance(call.target, tuple) else [result], strict=True)
        self.calls.append(call)
        made = [Value(name, t) for name in call.names if isinstance(t := self._tensors[name], Tensor)]
        self.pool += made
        return made

    def replay(self, program: Program, tensors: Sequence[Tensor], reserved: Collection[str] = ()) -> None:
        """Add a whole program, on these values of its inputs."""
        for (name, spec), tensor in zip(program.inputs, tensors, strict=True):
            self.declare(spec, reserved=name in reserved, tensor=tensor, name=name)
        for call in program.calls:
            self.add(call)

    def _declared(self) -> list[Tensor]:
        return [self._tensors[name] for name, _ in self.inputs]

    def _targets(self, op: Any, bound: dict[str, Any]) -> list[Tensor]:
        """What the call writes to. Eager does not refuse every write that depends on the order of elements."""
        targets = written_tensors(op, bound)
        declared = self._declared()
        for target in targets:
            if _storage(target) in self._maybe_shared:
                raise DeadEnd
            others = [tensor for tensor in tensors_in(list(bound.values())) if _storage(tensor) == _storage(target)]
            is_pointwise = torch.Tag.pointwise in op.tags
            if len(others) > 1 and not (is_pointwise and all(tensor is target for tensor in others)):
                raise DeadEnd
            if any(_shares_elements(t) for t in (target, *declared) if _storage(t) == _storage(target)):
                raise DeadEnd
        return targets

    def program(self, also: Sequence[Value] = ()) -> Program:
        """It returns every result that nothing uses, every one that was written to, and those that are asked for."""
        used = {name for call in self.calls for name in call.uses}
        made = [name for call in self.calls for name in call.names]
        wanted = {value.name for value in also}
        changed = {
            name for name in made if isinstance(t := self._tensors[name], Tensor) and t._version and t._base is None
        }
        outputs = tuple(name for name in made if name not in used or name in wanted | changed)
        return Program(tuple((name, spec) for name, spec in self.inputs if name in used), tuple(self.calls), outputs)


def _notation(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_notation, value))
    return Ref(value.name) if isinstance(value, Value) else value
