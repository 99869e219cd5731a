"""Several programs as one, which share a compilation and nothing else. Nothing here imports torch."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from difftest.program import Call, Program, Ref


def _renamed(program: Program, numbers: "itertools.count[int]") -> Program:
    new = {name: f"x{next(numbers)}" for name, _ in program.inputs}
    new |= {name: f"v{next(numbers)}" for call in program.calls for name in call.names}

    def renamed(call: Call) -> Call:
        names = tuple(new[name] for name in call.names)
        call = call.map_leaves(lambda leaf: Ref(new[leaf.name]) if isinstance(leaf, Ref) else leaf)
        return replace(call, target=names[0] if isinstance(call.target, str) else names or call.target)

    inputs = tuple((new[name], replace(spec, shares=spec.shares and new[spec.shares])) for name, spec in program.inputs)
    outputs = tuple(new[name] for name in program.outputs)
    return replace(program, inputs=inputs, calls=tuple(map(renamed, program.calls)), outputs=outputs, name=None)


def can_join(first: Program, second: Program) -> bool:
    is_plain = not (first.later or first.numbers or second.later or second.numbers)
    return is_plain and (first.mode, first.autocast) == (second.mode, second.autocast)


def joined(programs: Sequence[Program]) -> Program:
    if len(programs) == 1:
        return replace(programs[0], name=None)
    numbers = itertools.count()
    parts = [_renamed(program, numbers) for program in programs]
    return replace(
        parts[0],
        inputs=tuple(each for part in parts for each in part.inputs),
        calls=tuple(each for part in parts for each in part.calls),
        outputs=tuple(each for part in parts for each in part.outputs),
    )
