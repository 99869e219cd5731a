"""Giving a captured program the values without which a replay would be invalid."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from difftest.aten import traits
from difftest.aten.tables import Trait
from difftest.capture.chains import Wiring, is_view
from difftest.capture.events import Event, Memory, Use
from difftest.capture.recorder import MOST_INTEGERS
from difftest.inputs.drawing import constrained, saved
from difftest.inputs.editing import recorded
from difftest.inputs.scaling import BUDGET
from difftest.program import DTYPES, Program, Stored, TensorSpec, refs_in
from difftest.sources.notation import Inexpressible

_CASTS = Trait("_to_copy copy_.*")
_TAKES_ANY_INTEGER = Trait(
    f"{traits.TAKES_ANY_INTEGER.keys} {_CASTS.keys} fill masked_fill zero_.* *_like new_* repeat constant_pad_nd "
    "_local_scalar_dense nonzero equal isin unique* _unique* masked_select log.* mean *attention* "
    "native_dropout_backward"
)
_MOVES_DATA = Trait("gather take scatter* masked_scatter* index* _index* _unsafe_index*")
# Their integers decide the size of the result.
_REPEATS = Trait("repeat_interleave")
# A program with values keeps its size, so a larger chain would be slow to replay.
_LARGEST_WITH_VALUES = 2**21


def with_values(program: Program, events: Sequence[Event], wiring: Wiring) -> Program:
    """Give every input its real values if all were kept; else only those inputs that need them.

    Raises `Inexpressible` if an input needs values that it cannot have.
    """
    uses = {name: use for name, (_, use) in wiring.inputs.items()}
    if all(use.digest for use in uses.values()):
        return _with(program, {name: _stored(spec, uses[name]) for name, spec in program.inputs})
    direct, computed = _bounded(events, wiring)
    views = [view for event in events for view in [*(use.view for use in event.uses), *event.results] if view]
    size = max(spec.numel for _, spec in views)
    is_small = size < BUDGET and all(uses[name].integers is not None for name in direct)
    # The input rules know an operator's indices, and can draw them again when the case is scaled down.
    if direct and (len(events) == 1 or not is_small):
        direct -= _ruled(program, uses)
    needed = direct | computed
    if needed and len(events) > 1 and size > _LARGEST_WITH_VALUES:
        raise Inexpressible("it is too large to replay without scaling")
    return _with(program, {name: _inline(spec, uses[name]) for name, spec in program.inputs if name in needed})


def _ruled(program: Program, uses: Mapping[str, Use]) -> set[str]:
    """The inputs whose rules give valid values. Masks and repeats also decide sizes, which no rule ensures."""
    with torch.random.fork_rng(devices=[]):
        ruled = constrained(program) | saved(program)
    repeats = {name for call in program.calls if call.op in _REPEATS for name in call.uses}
    sizing = repeats | {name for name, spec in program.inputs if spec.dtype == "b8"}
    return ruled - {name for name in sizing if uses[name].integers is not None}


def _with(program: Program, specs: Mapping[str, TensorSpec]) -> Program:
    return replace(program, inputs=tuple((name, specs.get(name, spec)) for name, spec in program.inputs))


def _stored(spec: TensorSpec, use: Use) -> TensorSpec:
    return replace(spec, data=Stored(use.digest)) if use.digest and spec.numel else spec


def _inline(spec: TensorSpec, use: Use) -> TensorSpec:
    if not spec.numel:
        return spec
    if use.integers is None:
        raise Inexpressible(f"no input rule covers its integers, and they are more than {MOST_INTEGERS:,}")
    values = use.integers.tolist()
    return replace(spec, values=tuple(values[:1] if len(set(values)) == 1 else values))


def _bounded(events: Sequence[Event], wiring: Wiring) -> tuple[set[str], set[str]]:
    """The inputs that become indices, offsets and the like: as they are or through views, and through arithmetic."""
    # For each value, the inputs that decide its range, and whether it is only a view of them.
    origins: dict[str, set[tuple[str, bool]]] = {name: {(name, True)} for name in wiring.inputs}
    found: set[tuple[str, bool]] = set()
    for event, arguments, results in zip(events, wiring.arguments, wiring.results, strict=True):
        op = event.row.calls[0].op
        everything = {origin for argument in arguments for origin in origins[argument]}
        exact_arguments = {each for each, use in zip(arguments, event.uses, strict=True) if _is_exact(use.view[1])}
        exact = {origin for argument in exact_arguments for origin in origins[argument]}
        if not (is_view(event) or op in _TAKES_ANY_INTEGER):
            moved = _moved(event, arguments) if op in _MOVES_DATA else set()
            found |= {origin for argument in exact_arguments - moved for origin in origins[argument]}
        for result, view in zip(results, event.results, strict=True):
            # The indices that topk and its kin find are in range whatever floats they are given.
            passed = exact if view and _is_exact(view[1]) and op not in _CASTS else everything
            origins[result] = {(source, same and is_view(event)) for source, same in passed}
        for memory in {use.view[0] for use in event.uses if use.written}:
            for alias in _names_of(memory, events, wiring) & origins.keys():
                origins[alias] = origins[alias] | {(source, False) for source, _ in everything}
    return {name for name, same in found if same}, {name for name, same in found if not same}


def _moved(event: Event, arguments: Sequence[str]) -> set[str]:
    """The arguments of an indexing call that are data, and not also indices."""
    call = event.row.calls[0]
    names = dict(zip(call.uses, arguments, strict=True))
    roles = [(role, names[name]) for role, value in vars(recorded(call)).items() for name in refs_in(value)]
    return set(arguments) - {name for role, name in roles if role in ("index", "indices", "mask")}


def _names_of(memory: Memory, events: Sequence[Event], wiring: Wiring) -> set[str]:
    names = {name for name, (_, use) in wiring.inputs.items() if use.view[0] is memory}
    for event, results in zip(events, wiring.results, strict=True):
        names |= {name for name, view in zip(results, event.results, strict=True) if view and view[0] is memory}
    return names


def _is_exact(spec: TensorSpec) -> bool:
    return DTYPES[spec.dtype].kind in ("int", "bool")
