"""The steps from a program as recorded to the program that runs."""

import functools
from dataclasses import dataclass, replace

from difftest.aten import InvalidCall
from difftest.aten.shapes import Shapes, written_inputs
from difftest.aten.validate import validate_call
from difftest.inputs.adapting import adapt, densify, retype
from difftest.inputs.drawing import stored_values
from difftest.inputs.migrations import migrate
from difftest.inputs.other_sizes import SIZES, count_sizes, with_other_sizes
from difftest.inputs.outputs import name_results
from difftest.inputs.scaling import BUDGET, elements, narrow_gaps, scale
from difftest.inputs.training import with_gradients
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
    was_sparse: bool = False

    def dense(self) -> "Prepared":
        """The same without sparse tensors."""
        return self._densified or self

    @functools.cached_property
    def _densified(self) -> "Prepared | None":
        notes = list(self.notes)
        program = densify(self.program, notes)
        return None if len(notes) == len(self.notes) else replace(_finish(program, notes, self.scaled), was_sparse=True)

    @functools.cached_property
    def resized(self) -> "Prepared":
        """The same with further calls at other sizes."""
        # Eager's sparse program and its dense equivalent would not be given the same sizes.
        program = self.program if self.was_sparse or self._densified else with_other_sizes(self.program)
        count = count_sizes(program)
        notes = [] if program is self.program else ["called again at other sizes"]
        notes += [f"called at only {count} size{'s' * (count > 1)}: difftest found no other"] * (count < SIZES)
        return replace(self, program=program, notes=(*self.notes, *notes), text=_text(program))

    def ran_as(self, *more_notes: str) -> str | None:
        """What was executed and why, or None if that is just what was recorded."""
        notes = [*self.notes, *more_notes]
        return "\n".join([self.text, *(f"# {note}" for note in notes)]) if notes else None


def validate(program: Program) -> None:
    """Raise `InvalidCall` if the installed torch lacks an operator, or a call does not fit its schema."""
    for number in range(program.times_called if program.numbers else 1):
        for call in migrate(program.at(number).inlined(), []).calls:
            validate_call(call)
    constants = [name for name, spec in program.inputs if spec.constant]
    if constants and (written := written_inputs(migrate(program, [])).intersection(constants)):
        raise InvalidCall(f"the program writes to the constant {min(written)}")


def prepare(program: Program, device: str, dtype: str | None = None, budget: int | None = BUDGET) -> Prepared:
    """Raise `NotRunnable` if the device cannot run it. Without a `budget`, the program keeps its size."""
    for _, spec in program.inputs:
        if spec.data is not None:
            stored_values(spec)
    notes: list[str] = []
    program = migrate(program, notes)
    if dtype is not None:
        program = retype(program, dtype, notes)
    # The sizes and gaps of such a program are part of what it tests.
    if program.later or program.numbers or any(spec.shares for _, spec in program.inputs):
        budget = None
    smaller = program if budget is None else scale(program, budget)
    scaled = smaller is not program
    if scaled:
        notes.append(f"scaled down from {elements(program):,} elements")
    if budget is not None:
        smaller = narrow_gaps(smaller, budget, notes)
    program = adapt(smaller, device, notes)
    return _finish(with_gradients(program) if program.mode == "train" else program, notes, scaled)


def _text(program: Program) -> str:
    row = format_row(program) if program.mode == "eval" else None
    return " ".join(row) if row else format_program(replace(program, name=None)).rstrip()


def nbytes_of(program: Program, shapes: Shapes | None = None) -> int:
    results = (shapes or Shapes(program)).results()
    return sum(spec.nbytes for _, spec in program.inputs) + sum(each.numel() * each.element_size() for each in results)


def _finish(program: Program, notes: list[str], scaled: bool) -> Prepared:
    shapes = Shapes(program)
    nbytes = nbytes_of(program, shapes)
    return Prepared(
        name_results(program, shapes), tuple(notes), _text(program), scaled, elements(program, shapes), nbytes
    )
