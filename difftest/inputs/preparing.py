"""The steps from a program as recorded to the program that runs."""

import functools
from dataclasses import dataclass, replace

from difftest.aten.shapes import Shapes
from difftest.aten.validate import validate_call
from difftest.inputs.adapting import adapt, densify, retype
from difftest.inputs.drawing import stored_values
from difftest.inputs.migrations import migrate
from difftest.inputs.outputs import name_results
from difftest.inputs.scaling import BUDGET, elements, narrow_gaps, scale
from difftest.program import Program, format_program, format_row


@dataclass(frozen=True)
class Prepared:
    """A runnable program: each of its outputs is one tensor or number."""

    program: Program
    notes: tuple[str, ...]
    """How it differs from the recorded program."""
    text: str
    """The program, as a row where it is one."""
    scaled: bool
    elements: int
    nbytes: int
    """The size of its inputs and of every call's results."""

    def dense(self) -> "Prepared":
        """The same without sparse tensors."""
        return self._densified or self

    @functools.cached_property
    def _densified(self) -> "Prepared | None":
        notes = list(self.notes)
        program = densify(self.program, notes)
        return None if len(notes) == len(self.notes) else _finish(program, notes, self.scaled)

    def ran_as(self, *more_notes: str) -> str | None:
        """What was executed and why, or None if that is just what was recorded."""
        notes = [*self.notes, *more_notes]
        return "\n".join([self.text, *(f"# {note}" for note in notes)]) if notes else None


def validate(program: Program) -> None:
    """Raise `InvalidCall` if the installed torch lacks an operator, or a call does not fit its schema."""
    for call in migrate(program, []).calls:
        validate_call(call)


def prepare(program: Program, device: str, dtype: str | None = None, budget: int | None = BUDGET) -> Prepared:
    """Raise `NotRunnable` if the device cannot run it. Without a `budget`, the program keeps its size."""
    for _, spec in program.inputs:
        if spec.data is not None:
            stored_values(spec)
    notes: list[str] = []
    program = migrate(program, notes)
    if dtype is not None:
        program = retype(program, dtype, notes)
    smaller = program if budget is None else scale(program, budget)
    scaled = smaller is not program
    if scaled:
        notes.append(f"scaled down from {elements(program):,} elements")
    if budget is not None:
        smaller = narrow_gaps(smaller, budget, notes)
    return _finish(adapt(smaller, device, notes), notes, scaled)


def _finish(program: Program, notes: list[str], scaled: bool) -> Prepared:
    shapes = Shapes(program)
    row = format_row(program)
    text = " ".join(row) if row else format_program(replace(program, name=None)).rstrip()
    nbytes = sum(spec.nbytes for _, spec in program.inputs)
    nbytes += sum(result.numel() * result.element_size() for result in shapes.results())
    return Prepared(name_results(program, shapes), tuple(notes), text, scaled, elements(program, shapes), nbytes)
