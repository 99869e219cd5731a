"""A program with the exact values of its inputs, and how values follow a program that changes."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from difftest.aten import TORCH_DTYPES
from difftest.aten.dtypes import FP8
from difftest.aten.shapes import Shapes
from difftest.inputs import Draw, draw, draws
from difftest.inputs.domains import is_inexact
from difftest.inputs.drawing import constants_of, constrained, saved
from difftest.inputs.nans import widened
from difftest.inputs.scaling import elements
from difftest.program import Program, format_program
from difftest.program.printing import format_number
from difftest.results import Result

_REDRAWS = 3


@dataclass(frozen=True)
class Specimen:
    program: Program
    """The call that fails. No input has `values`, so one compilation serves every change of them."""
    inputs: Sequence[Tensor]
    earlier: tuple[Program, ...] = ()
    """The calls of the same compilation that come before it."""
    earlier_values: tuple[Mapping[str, Tensor], ...] = ()
    """Their inputs, by name. Those that are missing get ordinary values."""

    @classmethod
    def of(cls, program: Program, inputs: Sequence[Tensor], earlier: Sequence["Specimen"] = ()) -> "Specimen":
        specs = tuple((name, replace(spec, values=None, data=None)) for name, spec in program.inputs)
        calls, values = tuple(each.program for each in earlier), tuple(each.values for each in earlier)
        return cls(replace(program, inputs=specs, name=None), inputs, calls, values)

    @functools.cached_property
    def whole(self) -> Program:
        return called_after(self.earlier, self.program)

    def fails_last(self, outcome: Result) -> bool:
        """Whether no earlier call is known to be the one that failed."""
        return outcome.call in (None, len(self.earlier) + 1)

    @functools.cached_property
    def each_call(self) -> list["Specimen"]:
        """The earlier calls and then this one, each by itself."""
        constants, found = constants_of(self.program, self.inputs), []
        for seed, (call, values) in enumerate(itertools.zip_longest(self.earlier, self.earlier_values), 1):
            found.append(Specimen(call, draw(call, seed, given={**(values or {}), **constants})))
        return [*found, Specimen(self.program, self.inputs)]

    def all_inputs(self) -> list[list[Tensor]]:
        return [list(call.inputs) for call in self.each_call]

    @functools.cached_property
    def values(self) -> dict[str, Tensor]:
        return {name: tensor for (name, _), tensor in zip(self.program.inputs, self.inputs, strict=True)}

    @functools.cached_property
    def shapes(self) -> Shapes:
        return Shapes(self.program)

    @functools.cached_property
    def saved(self) -> set[str]:
        return saved(self.program)

    @functools.cached_property
    def free(self) -> list[str]:
        """The inputs that may hold any values."""
        bound = constrained(self.program) | self.saved
        return [name for name, spec in self.program.inputs if name not in bound and spec.numel]

    @property
    def elements(self) -> int:
        return elements(self.program, self.shapes)

    def with_values(
        self, changes: Mapping[str, Tensor], earlier: Sequence[Mapping[str, Tensor]] | None = None
    ) -> "Specimen":
        """`earlier` has changes for each earlier call. Saved tensors, such as statistics, are computed again."""
        given = {name: tensor for name, tensor in self.values.items() if name not in self.saved} | dict(changes)
        found = replace(self, inputs=draw(self.program, given=given)) if changes else self
        if earlier is None:
            return found
        calls = zip(self.each_call, earlier, strict=False)
        return replace(found, earlier_values=tuple(call.with_values(new).values for call, new in calls))

    def text(self, name: str | None = None) -> str:
        """In `.prog` notation, with the values written out."""
        return format_program(self.spelled_out(name))

    def spelled_out(self, name: str | None = None) -> Program:
        *earlier, last = (call._written_out() for call in self.each_call)
        return called_after(earlier, replace(last, name=name))

    def _written_out(self) -> Program:
        specs = tuple(
            (key, replace(spec, values=tuple(period(numbers(self.values[key]))) if spec.numel else None))
            for key, spec in self.program.inputs
        )
        return replace(self.program, inputs=specs)


def called_after(earlier: Sequence[Program], last: Program) -> Program:
    """One program with all these calls, and the last one's name and constants."""
    constants = {name: spec for name, spec in last.inputs if spec.constant}
    first, *rest = (
        replace(last, inputs=tuple((dict(call.inputs) | constants).items()), numbers=call.numbers)
        for call in (*earlier, last)
    )
    return first.followed_by(rest)


def numbers(tensor: Tensor) -> list[Any]:
    """The elements in row-major order, each with the fewest digits that give back its bits."""
    if not tensor.is_floating_point() or tensor.dtype in FP8:  # 450 would give back 448, and mislead
        return list((widened(tensor) if is_inexact(tensor.dtype) else tensor).flatten().tolist())
    exact = tensor.flatten()
    best = widened(exact)
    settled = ~exact.isfinite()
    for digits in range(1, 10):
        left = (~settled).nonzero().flatten()
        short = torch.tensor([float(f"{value:.{digits}g}") for value in best[left].tolist()], dtype=torch.float64)
        same = short.to(exact.dtype) == exact[left]
        best[left[same]], settled[left[same]] = short[same], True
    return best.tolist()


def period(values: list[Any]) -> list[Any]:
    """The shortest start of the list, of up to 16 values, that gives it all by repeating; else the list."""
    texts = list(map(format_number, values))
    length = next((n for n in range(1, min(len(values) // 2, 16) + 1) if texts[n:] == texts[:-n]), len(values))
    return values[:length]


@dataclass(frozen=True)
class Focus:
    """The element that is most wrong, in a tensor of this shape."""

    shape: tuple[int, ...]
    index: tuple[int, ...]


def carried(
    old: Specimen, program: Program, known: Mapping[str, Tensor], focus: Focus | None, theme: str
) -> Iterator[Specimen]:
    """Ways to give values to a changed program, the likeliest to keep the failure first.

    `known` has the values of its new inputs. Indices and the like are drawn again unless every tensor keeps its shape.
    """
    specs = dict(program.inputs)
    sources = {name: tensor for name, tensor in {**old.values, **known}.items() if name in specs and tensor.numel()}

    def cast(name: str, tensor: Tensor) -> Tensor:
        dtype = TORCH_DTYPES[specs[name].dtype]
        return (tensor.real if tensor.is_complex() and not dtype.is_complex else tensor).to(dtype)

    before = {call.names: call for call in old.program.calls}
    keeps_calls = all(before.get(call.names) == call for call in program.calls) or len(program.calls) < len(before)
    same_shapes = all(tuple(tensor.shape) == specs[name].shape for name, tensor in sources.items())
    bound = constrained(program) | saved(program)
    constants: dict[str, Tensor] = {}

    def drawn(given: Mapping[str, Tensor], seed: int = 0, which: Draw | None = None) -> Specimen:
        """Other constants would take another compilation, so all keep the first's."""
        inputs = draw(program, seed, which, {**given, **constants})
        constants.update(constants_of(program, inputs))
        return Specimen(program, inputs)

    if same_shapes and keeps_calls:
        yield drawn({name: cast(name, tensor) for name, tensor in sources.items()})
    for place in ("first",) if same_shapes else ("first", "last", "start", "end", "flat"):
        free = (name for name in sources if name not in bound and specs[name].numel)
        yield drawn({name: cast(name, _window(sources[name], specs[name].shape, place, focus)) for name in free})
    themed = [which for which in draws(program, "special") if which.theme == theme] or [Draw("normal", "ordinary")]
    for seed in range(_REDRAWS):
        yield drawn({}, seed, themed[seed % len(themed)])


def _window(tensor: Tensor, shape: tuple[int, ...], place: str, focus: Focus | None) -> Tensor:
    """Part of the tensor: its start or end, or that which has the telling element first or last."""
    fits = tensor.dim() == len(shape) and all(new <= old for new, old in zip(shape, tensor.shape, strict=True))
    if place == "flat" or not fits:
        count = torch.Size(shape).numel()
        return tensor.flatten().repeat(-(-count // tensor.numel()))[:count].reshape(shape)
    for dim, (at, new) in enumerate(zip(_telling(tensor, focus), shape, strict=True)):
        start = {"first": at, "last": at - new + 1, "start": 0, "end": tensor.shape[dim]}[place]
        tensor = tensor.narrow(dim, max(0, min(start, tensor.shape[dim] - new)), new)
    return tensor


def _telling(tensor: Tensor, focus: Focus | None) -> list[int]:
    """The index that lines up with the wrong element where sizes agree, and else that of the strangest value."""
    fixed: dict[int, int] = {}
    if focus is not None:
        left = list(zip(focus.shape, focus.index, strict=True))
        for dim in reversed(range(tensor.dim())):
            if left and left[-1][0] == tensor.shape[dim]:
                fixed[dim] = left.pop()[1]
            elif left and len(focus.shape) >= tensor.dim():
                left.pop()
    part = tensor[tuple(slice(fixed[d], fixed[d] + 1) if d in fixed else slice(None) for d in range(tensor.dim()))]
    size = (part.to(torch.complex128) if part.is_complex() else part.double()).abs()
    strangeness = torch.where(size == 0, 0.0, size.log2().abs()).nan_to_num(4000, 2000)
    index = torch.unravel_index(strangeness.argmax(), part.shape) if part.dim() else ()
    return [fixed.get(dim, int(at)) for dim, at in enumerate(index)]
