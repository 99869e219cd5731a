"""Rewriting a program call by call."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from difftest.aten import bind, resolve
from difftest.aten.shapes import Shapes
from difftest.aten.tables import Arguments, Table
from difftest.program import Call, Program, Ref, Symbol, TensorSpec, Value


class NotRunnable(Exception):
    """difftest asks no backend to run this program. The message is the reason of the `skipped` verdict."""


class Editor:
    """Collects the rewritten program. A rule emits the calls that replace one, and returns a note that says why."""

    def __init__(self, program: Program) -> None:
        self.program = replace(program, calls=())
        self.original = program

    def emit(self, call: Call) -> None:
        self.program = replace(self.program, calls=(*self.program.calls, call))

    def fresh_name(self, stem: str) -> str:
        return replace(self.original, calls=self.original.calls + self.program.calls).fresh_name(stem)

    def temporary(self, op: str, *args: Value, **kwargs: Value) -> Ref:
        """Emit a call whose result gets a new name."""
        name = self.fresh_name("t")
        self.emit(Call(op, args, tuple(kwargs.items()), name))
        return Ref(name)

    def meta(self, value: Any) -> Any:
        """The meta tensor behind a name; None if it is unknown, or if the value is no name."""
        return Shapes(self.program).names[value.name] if isinstance(value, Ref) else None

    def sole_input(self, value: Ref) -> TensorSpec | None:
        """The value's declaration, if it is an input that nothing else uses."""
        uses = [name for call in self.original.calls for name in call.uses] + list(self.original.outputs)
        return dict(self.program.inputs).get(value.name) if uses.count(value.name) == 1 else None

    def declare(self, value: Ref, spec: TensorSpec) -> Ref:
        """Give an input another declaration."""
        self.program = replace(self.program, inputs=tuple((dict(self.program.inputs) | {value.name: spec}).items()))
        return value

    def cast(self, value: Ref, dtype: str) -> Ref:
        """The value in another dtype. An input that nothing else uses is simply declared with it."""
        if spec := self.sole_input(value):
            return self.declare(value, replace(spec, dtype=dtype))
        return self.temporary("aten._to_copy.default", value, dtype=Symbol(dtype))


Rewrite = Callable[[Call, Arguments, Editor], str | None]


def recorded(call: Call) -> Arguments:
    """The call's arguments by name, in the program's notation."""
    return Arguments(**bind(resolve(call.op), call.args, dict(call.kwargs)))


def rewrite(program: Program, rules: Table[Rewrite], notes: list[str]) -> Program:
    """Apply the rules, and add their notes. A rule that returns None leaves its call as it is."""
    if not any(rules.get(call.op) for call in program.calls):
        return program
    editor = Editor(program)
    for call in program.calls:
        rule = rules.get(call.op)
        note = rule(call, recorded(call), editor) if rule else None
        if note is None:
            editor.emit(call)
        elif note not in notes:
            notes.append(note)
    return editor.program
