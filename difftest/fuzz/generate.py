"""One new program: the most promising of a few candidates. This runs in a worker, since eager may crash."""

import fnmatch
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from difftest.aten import InvalidCall
from difftest.fuzz.builder import MOST_CALLS, MOST_ELEMENTS, Builder, DeadEnd
from difftest.fuzz.choices import Choices
from difftest.fuzz.motifs import ANY, MOTIFS, Steps
from difftest.fuzz.mutations import mutated
from difftest.fuzz.ops import CATALOGUE
from difftest.fuzz.steering import Steering
from difftest.inputs import NotRunnable, draw, prepare
from difftest.inputs.drawing import constrained, saved
from difftest.inputs.scaling import elements
from difftest.program import Program, format_program
from difftest.sources.selection import op_spellings

_CANDIDATES = 3
_MOST_TRIES = 300


def _is_among(op: str, globs: Sequence[str]) -> bool:
    return any(fnmatch.filter([text.lower() for text in op_spellings(op)], glob.strip().lower()) for glob in globs)


def catalogued(globs: Sequence[str]) -> set[str]:
    return {entry.full_name for entry in CATALOGUE.values() if _is_among(entry.full_name, globs)}


def generate(
    key: str, steering: Steering, seed: Program, seeded: float, ops: Sequence[str], scratch: Path | None = None
) -> Program | None:
    """The same arguments give the same program. None if no candidate is valid and calls one of `ops`.

    With the chance `seeded`, it is a mutation of the seed.
    Before each call of eager, the program so far goes to `scratch`: if the process dies, that is the one to run.
    """
    random = Choices(key)

    def about_to_run(program: Program) -> None:
        if scratch is not None:
            scratch.write_text(format_program(program))

    wanted = catalogued(ops)
    appeal = steering.appeal()
    # The kind of program is chosen first, or long chains would always be the most promising.
    from_seed = random.chance(seeded) or bool(ops and not wanted)
    (chosen,) = random.choices(list(MOTIFS), list(MOTIFS.values()))
    candidates: list[Program] = []
    for attempt in range(_MOST_TRIES):
        step = Steps(Builder(random, about_to_run), appeal, wanted)
        if attempt and attempt % 10 == 0:
            from_seed = bool(ops and not wanted)
            (chosen,) = random.choices(list(MOTIFS), list(MOTIFS.values()))
        try:
            program = _grown(seed, step) if from_seed else step.b.program(chosen(step))
        except (DeadEnd, InvalidCall, NotRunnable):
            continue
        if not ops or any(_is_among(call.op, ops) for call in program.calls):
            candidates.append(program)
        if len(candidates) == _CANDIDATES:
            break
    return max(candidates, key=steering.promise, default=None)


def _grown(seed: Program, step: Steps) -> Program:
    """A mutation of the seed, sometimes with more calls after it."""
    b, random = step.b, step.random
    try:
        program = prepare(mutated(seed, random), "cpu", None, None).program
        if len(program.calls) > MOST_CALLS or elements(program) > MOST_ELEMENTS:
            raise DeadEnd
        tensors, bound = draw(program), constrained(program) | saved(program)
    except (RuntimeError, IndexError, ZeroDivisionError):  # the shape and input rules met arguments that are invalid
        raise DeadEnd from None
    for (name, spec), tensor in zip(program.inputs, tensors, strict=True):
        b.declare(spec, reserved=name in bound, tensor=tensor, name=name)
    for call in program.calls:
        b.add(call)
    results = [value for value in b.pool if value.name in program.outputs and value.kind != "c"]
    if results and random.chance(0.4):
        with b.or_nothing():
            step.several(results[0], 1, 2, *ANY)
    made = {name for call in program.calls for name in call.names}
    grown = b.program()
    return replace(grown, outputs=(*program.outputs, *(name for name in grown.outputs if name not in made)))
