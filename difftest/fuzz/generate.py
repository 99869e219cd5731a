"""The candidates for one new program. This runs in a worker, since eager may crash."""

import fnmatch
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from difftest.aten import InvalidCall, resolve
from difftest.fuzz.blocks import stacked
from difftest.fuzz.builder import MOST_ELEMENTS, Builder, DeadEnd
from difftest.fuzz.choices import RARE_DTYPES, Choices, kind
from difftest.fuzz.motifs import MOTIFS
from difftest.fuzz.mutations import mutated
from difftest.fuzz.near_misses import near_miss
from difftest.fuzz.ops import CATALOGUE
from difftest.fuzz.orders import MOST_CALLS, Order, Style
from difftest.fuzz.steps import ANY, Steps
from difftest.fuzz.styles import called_again, require_valid, styled
from difftest.inputs import NotRunnable, draw, prepare
from difftest.inputs.drawing import constrained, saved
from difftest.inputs.editing import recorded
from difftest.inputs.scaling import elements
from difftest.oracle.rules.latitude import is_unconstrained
from difftest.program import DTYPES, Program, format_program
from difftest.sources.selection import op_spellings

_TRIES = 15
# Compilers often raise on fp8 and the wide unsigned integers, which would hide whatever else a program holds.
_WITH_RARE_DTYPES = 0.06


def _is_among(op: str, globs: Sequence[str]) -> bool:
    return any(fnmatch.filter([text.lower() for text in op_spellings(op)], glob.strip().lower()) for glob in globs)


def catalogued(globs: Sequence[str]) -> set[str]:
    return {entry.full_name for entry in CATALOGUE.values() if _is_among(entry.full_name, globs)}


def _leaning(style: Style, random: Choices) -> dict[str, float]:
    factors = dict.fromkeys(RARE_DTYPES, 8 if random.chance(_WITH_RARE_DTYPES) else 1e-6)
    if style.mode == "train" or style.autocast:
        factors |= {name: 1e-3 * factors.get(name, 1) for name in DTYPES if kind(name) != "f"}
    if style.mode == "train":
        # In 16 bits, the allowance of a backward pass is wide, and takes many runs to measure.
        factors |= {"f16": 0.25, "bf16": 0.25}
    return factors


def generate(order: Order, scratch: Path | None = None) -> list[Program]:
    """Up to `order.count` valid programs.

    Before each call of eager, the program so far goes to `scratch`: if the process dies, that is the one to run.
    """
    random, wanted = Choices(order.key), catalogued(order.ops)

    def about_to_run(program: Program) -> None:
        if scratch is not None:
            scratch.write_text(format_program(program))

    def require(program: Program) -> None:
        about_to_run(program)
        require_valid(program, random)

    if order.ops and not wanted and order.source == "motif":
        order = replace(order, source="seed")
    if order.source == "neighbour":
        # A pattern with dropout can be fired, but nothing that its near misses compute could be checked.
        order = replace(order, parents=list(filter(_is_predictable, order.parents)))
        if not order.parents:
            return []
    found: list[Program] = []
    with random.leaning(_leaning(order.style, random)):
        for attempt in range(_TRIES * order.count):
            # The motif stays for two candidates, or long chains would always be the most promising.
            if attempt % 2 == 0:
                (motif,) = random.choices(MOTIFS, [each.weight_in(order.style) for each in MOTIFS])
            step = Steps(Builder(random, about_to_run), order.appeal, wanted)
            try:
                if order.source == "neighbour":
                    program = _neighbour(order.parents[attempt % len(order.parents)], step, require)
                else:
                    seed = random.choice(order.parents) if order.source == "seed" else None
                    plain = _grown(seed, step) if seed else step.b.program(motif.grow(step))
                    program = styled(plain, order.style, random)
                    if replace(order.style, later=False) != Style():
                        require(program)
                if not order.ops or any(_is_among(call.op, order.ops) for call in program.calls):
                    found.append(called_again(program, random, require) if order.style.later else program)
            except (DeadEnd, InvalidCall, NotRunnable):
                continue
            if len(found) == order.count:
                break
    return found


def _is_predictable(program: Program) -> bool:
    return not any(is_unconstrained(resolve(call.op), vars(recorded(call))) for call in program.calls)


def _neighbour(parent: Program, step: Steps, require: Callable[[Program], None]) -> Program:
    program = near_miss(parent.at(0).inlined(), step.random)
    require(program)
    return program


def _grown(seed: Program, step: Steps) -> Program:
    """A mutation of the seed, sometimes with more calls or whole blocks after it."""
    b, random = step.b, step.random
    try:
        program = prepare(mutated(seed, random), "cpu", None, None).program
        if len(program.calls) > MOST_CALLS or elements(program) > MOST_ELEMENTS:
            raise DeadEnd
        tensors, bound = draw(program), constrained(program) | saved(program)
    except (RuntimeError, IndexError, ZeroDivisionError):  # the shape and input rules met arguments that are invalid
        raise DeadEnd from None
    b.replay(program, tensors, bound)
    results = [value for value in b.pool if value.name in program.outputs and value.kind != "c"]
    if results and results[0].kind == "f" and results[0].rank > 1 and random.chance(0.2):
        stacked(step, results[0])
    elif results and random.chance(0.4):
        with b.or_nothing():
            step.several(results[0], 1, 2, *ANY)
    made = {name for call in program.calls for name in call.names}
    grown = b.program()
    return replace(grown, outputs=(*program.outputs, *(name for name in grown.outputs if name not in made)))
