"""Further calls of a program at other sizes, for a backend that compiles once for them all."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from difftest.inputs.gradients import refit_gradients
from difftest.inputs.resizing import AxisKey, Resizer
from difftest.program import Call, Program, Ref, Scalar, TensorSpec, format_value

SIZES = 3
# Equal sizes stay equal and none becomes 1, since a compiler may specialise on either.
_STEPS: tuple[Callable[[int], int], ...] = (
    lambda size: size + 1 + size // 8,
    lambda size: max(2, size - 1 - size // 3),
    lambda size: size + 3 + size // 4,
    lambda size: 2 * size,
    lambda size: 3 * size,
)


def count_sizes(program: Program) -> int:
    """At how many different sizes the program is called."""
    return len({_shapes(program.at(call)) for call in range(program.times_called)})


def with_other_sizes(program: Program) -> Program:
    """The program with enough further calls for `SIZES` sizes, as far as its operators allow.

    A size among an operator's arguments becomes a number that each call gives.
    """
    calls = [program.at(call) for call in range(program.times_called)]
    seen = {_shapes(call) for call in calls}
    others: list[Program] = []
    for other in _resized(calls[0]) if len(seen) < SIZES else ():
        if _shapes(other) not in seen:
            seen.add(_shapes(other))
            others.append(other)
        if len(seen) == SIZES:
            break
    if not others:
        return program
    first, *rest = _with_numbers(calls, others)
    return first.followed_by(rest)


def _shapes(program: Program) -> tuple[tuple[int, ...], ...]:
    return tuple(spec.shape for _, spec in program.inputs)


def _resized(program: Program) -> Iterator[Program]:
    """For each step, the program with as many of its sizes changed as can be."""
    plain = program.inlined()
    resizer = Resizer(plain)

    def attempt(sizes: dict[AxisKey, int]) -> Program | None:
        try:
            found = resizer.resize(sizes)
        except (RuntimeError, IndexError, ZeroDivisionError):  # a rule's own meta kernels refuse the sizes
            return None
        if found is None or list(map(_form, found[0].calls)) != list(map(_form, plain.calls)):
            return None
        # Some backward kernels do not check their gradient's shape.
        pairs = list(zip(plain.inputs, refit_gradients(found[0]).inputs, strict=True))
        if any(old.constant and old != new for (_, old), (_, new) in pairs):
            return None
        return replace(found[0], inputs=tuple((name, _refilled(new)) for _, (name, new) in pairs))

    for step in _STEPS:
        wanted = {key: max(axis.least, step(axis.size)) for key, axis in resizer.axes.items()}
        best = attempt(wanted)
        kept: dict[AxisKey, int] = {}
        for size in () if best else sorted({size for _, size in wanted}):
            more = kept | {key: new for key, new in wanted.items() if key[1] == size}
            if found := attempt(more):
                best, kept = found, more
        if best is not None:
            yield best


def _refilled(spec: TensorSpec) -> TensorSpec:
    """Written-out values repeat or are cut short. Stored ones fit only their own shape."""
    return spec if spec.constant else replace(spec, values=spec.values and spec.values[: spec.numel], data=None)


def _form(call: Call) -> str:
    blank = call.map_leaves(lambda leaf: 0 if type(leaf) in (int, float) else leaf)
    return format_value((blank.args, blank.kwargs))


def _with_numbers(own: Sequence[Program], others: Sequence[Program]) -> list[Program]:
    """All of them with the same operator calls, whose arguments are numbers wherever they differ."""
    programs, first = [*own, *others], own[0]
    plain = [each.inlined() for each in programs]
    columns: dict[str, tuple[str, Sequence[Scalar]]] = {}

    def hoisted(leaf: Any, values: Sequence[Any]) -> Any:
        is_declared = isinstance(leaf, Ref) and leaf.name in dict(first.numbers)
        if not is_declared and len(set(map(repr, values))) == 1:
            return leaf
        if repr(values) not in columns:
            taken = {name: 0 for name, _ in columns.values()}
            fresh = replace(first, numbers=(*first.numbers, *taken.items())).fresh_name("n")
            columns[repr(values)] = leaf.name if is_declared and leaf.name not in taken else fresh, values
        return Ref(columns[repr(values)][0])

    calls = [
        call.with_leaves(map(hoisted, call.leaves, zip(*(each.calls[n].leaves for each in plain), strict=True)))
        for n, call in enumerate(first.calls)
    ]
    return [
        replace(each, calls=tuple(calls), numbers=tuple((name, values[n]) for name, values in columns.values()))
        for n, each in enumerate(programs)
    ]
