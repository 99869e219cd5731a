"""An order of cases in which every prefix covers as many operators, then as many kinds of call, as it can."""

import hashlib
import heapq
import math
from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

from difftest.program import Program, Ref, TensorSpec
from difftest.sources.cases import Case

# Without schemas, magnitude is what tells an axis, a kernel or a mode from a size.
_LARGEST_SETTING = 8

Kind: TypeAlias = tuple[tuple[Hashable, ...], ...]
"""For each call, its operator and what each argument is like, with sizes left out."""


def most_varied_first(cases: Iterable[Case], seed: int) -> list[Case]:
    """First a case for each operator, then one for each further kind of call, then second cases of a kind, and so on.

    Operators take turns throughout. The order depends on the seed and the cases' ids, not on the order given.
    """
    families: dict[frozenset[str], dict[Kind, list[Case]]] = {}
    for case in sorted(cases, key=lambda case: hashlib.blake2s(f"{seed} {case.id}".encode()).digest()):
        ops = frozenset([call.op for call in case.program.calls])
        families.setdefault(ops, {}).setdefault(_kind(case.program), []).append(case)
    ranked = []
    for turn, ops in enumerate(_covering_first(list(families))):
        kinds = families[ops]
        for novelty, kind in enumerate(_novel_first(kinds)):
            ranked += [((repeat, novelty, turn), case) for repeat, case in enumerate(kinds[kind])]
    return [case for _, case in sorted(ranked, key=lambda pair: pair[0])]


def _covering_first(families: list[frozenset[str]]) -> list[frozenset[str]]:
    """Greedy set cover. A family's gain only falls, so it is recounted when it reaches the top of the heap."""
    heap = [(-len(ops), index) for index, ops in enumerate(families)]
    heapq.heapify(heap)
    covered: set[str] = set()
    order = []
    while heap:
        promised, index = heapq.heappop(heap)
        gain = len(families[index] - covered)
        if gain < -promised:
            heapq.heappush(heap, (-gain, index))
        else:
            order.append(families[index])
            covered |= families[index]
    return order


def _novel_first(kinds: Iterable[Kind]) -> list[Kind]:
    """Kinds with an argument unlike any before come ahead of those that only recombine arguments."""
    seen: set[tuple[int, Hashable]] = set()
    novel: list[Kind] = []
    rest: list[Kind] = []
    for kind in kinds:
        traits = {trait for call in kind for trait in enumerate(call)}
        (rest if traits <= seen else novel).append(kind)
        seen |= traits
    return novel + rest


def _kind(program: Program) -> Kind:
    first = program.inputs[0][1].shape if program.inputs else ()
    tensors = {name: (spec.dtype, len(spec.shape), _layout(spec), spec.shape == first) for name, spec in program.inputs}
    return tuple(
        [
            (
                call.op,
                *[_trait(value, tensors) for value in call.args],
                *[(key, _trait(value, tensors)) for key, value in call.kwargs],
            )
            for call in program.calls
        ]
    )


def _trait(value: Any, tensors: dict[str, Any]) -> Hashable:
    kind = type(value)
    if kind is Ref:
        return tensors.get(value.name, "result")
    if kind is int:
        return value if abs(value) <= _LARGEST_SETTING else "large" if value > 0 else "-large"
    if kind is tuple:
        items = tuple([_trait(item, tensors) for item in value])
        if "large" in items:
            return "sizes", len(items)
        return frozenset(items) if len(items) > 2 and type(value[0]) is Ref else items
    if kind is float:
        return repr(value) if value in (0, 1) or not math.isfinite(value) else "real" if value > 0 else "-real"
    return "complex" if kind is complex else str(value)


def _layout(spec: TensorSpec) -> str:
    if 0 in spec.shape:
        return "empty"
    if spec.stride is None:
        return "offset" if spec.offset else "dense"
    steps = [step for size, step in zip(spec.shape, spec.stride, strict=True) if size > 1]
    if 0 in steps:
        return "broadcast"
    order = "row-major" if steps == sorted(steps, reverse=True) else "permuted"
    return order if spec.span == spec.numel else f"{order} with gaps"
