"""Chains: a few connected calls, which as a program compute just what they did in the script."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from difftest.aten import traits
from difftest.capture.events import Event, Memory, Use, View
from difftest.program import Call, Program, Ref, TensorSpec

LONGEST = 6


@dataclass
class Wiring:
    """Which value each argument is, and which each result."""

    inputs: dict[str, tuple[TensorSpec, Use]] = field(default_factory=dict)
    arguments: list[tuple[str, ...]] = field(default_factory=list)
    results: list[tuple[str, ...]] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)


def chains_ending_in(last: Event, recent: Mapping[int, Event]) -> Iterator[tuple[Hashable, tuple[Event, ...]]]:
    """Grow backwards, by the latest call that the chain depends on. Equal chains have equal keys."""
    chosen = {last.number: last}
    frontier = set(last.sources)
    while len(chosen) < LONGEST and (frontier := {n for n in frontier if n in recent and n not in chosen}):
        event = recent[max(frontier)]
        chosen[event.number] = event
        frontier |= event.sources
        events = tuple(chosen[number] for number in sorted(chosen))
        if not all(map(is_view, events)) and (wiring := wire(events)) is not None:
            yield (tuple(event.text for event in events), tuple(wiring.arguments)), events


def is_view(event: Event) -> bool:
    return traits.is_view(event.row.calls[0].op)


def wire(events: Sequence[Event]) -> Wiring | None:
    """None if the calls are not connected, or would compute something else without the calls between them.

    Inputs never share memory in a program. That changes nothing while they are only read, so memory that the chain
    writes to must have one root: a single input or result, of which its other names are views made in the chain.
    """
    wiring = Wiring()
    names: dict[View, str] = {}
    roots: dict[Memory, list[str]] = {}
    writes: dict[Memory, int] = {}
    changed: dict[Memory, None] = {}
    unread: dict[str, None] = {}
    groups: list[set[str]] = []
    for position, event in enumerate(events):
        for use, (_, spec) in zip(event.uses, event.row.inputs, strict=True):
            memory = use.view[0]
            if writes.setdefault(memory, use.writes) != use.writes:
                return None
            if use.view not in names:
                name = names[use.view] = f"x{len(wiring.inputs)}"
                wiring.inputs[name] = (spec, use)
                roots.setdefault(memory, []).append(name)
        arguments = tuple(names[use.view] for use in event.uses)
        for name in arguments:
            unread.pop(name, None)
        for memory in dict.fromkeys(use.view[0] for use in event.uses if use.written):
            writes[memory] += 1
            changed[memory] = None
        results = tuple(f"t{position}_{n}" if event.unpacks else f"t{position}" for n in range(len(event.results)))
        for name, view in zip(results, event.results, strict=True):
            if view is not None:
                names[view], unread[name] = name, None
                writes.setdefault(view[0], 0)
                roots.setdefault(view[0], [name])
        wiring.arguments.append(arguments)
        wiring.results.append(results)
        group = {*arguments, *results}
        groups = [other for other in groups if not other & group] + [group.union(*(g for g in groups if g & group))]
    if len(groups) > 1 or any(len(roots[memory]) > 1 for memory in changed):
        return None
    # Inputs are compared anyway. A result that was written to through a view has to be returned for that to show.
    for memory in changed:
        aliases = [name for view, name in names.items() if view[0] is memory]
        if roots[memory][0] not in wiring.inputs and (len(aliases) > 1 or not all(wiring.results)):
            unread[aliases[0]] = None
    wiring.outputs = list(unread)
    return wiring


def wire_row(event: Event) -> Wiring:
    """A row has an input for each argument, even where two are the same tensor."""
    inputs = {name: (spec, use) for (name, spec), use in zip(event.row.inputs, event.uses, strict=True)}
    return Wiring(inputs, [tuple(inputs)], [tuple(f"r{n}" for n in range(len(event.results)))])


def program_of(events: Sequence[Event], wiring: Wiring) -> Program:
    calls: list[Call] = []
    for event, arguments, results in zip(events, wiring.arguments, wiring.results, strict=True):
        renamed = {Ref(old): Ref(new) for (old, _), new in zip(event.row.inputs, arguments, strict=True)}
        call = event.row.calls[0].map_leaves(partial(_rename, renamed))
        calls.append(replace(call, target=(results or None) if event.unpacks else next(iter(results), None)))
    inputs = tuple((name, spec) for name, (spec, _) in wiring.inputs.items())
    return Program(inputs, tuple(calls), tuple(wiring.outputs))


def _rename(renamed: Mapping[Ref, Ref], leaf: Any) -> Any:
    return renamed.get(leaf, leaf)
