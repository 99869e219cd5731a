"""Rewriting a program call by call."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from difftest.aten import bind, resolve
from difftest.aten.shapes import Shapes
from difftest.aten.tables import Arguments, Table
from difftest.program import Call, Program, Ref, Symbol, Value


class NotRunnable(Exception):
    """difftest asks no backend to run this program. The message is the reason of the `skipped` verdict."""


class Editor:
    """Collects the rewritten program. A rule emits the calls that replace one, and returns a note that says why."""

    def __init__(self, program: Program) -> None:
        self.program = replace(program, calls=())
        self._original = program

    def emit(self, call: Call) -> None:
        self.program = replace(self.program, calls=(*self.program.calls, call))

    def temporary(self, op: str, *args: Value, **kwargs: Value) -> Ref:
        """Emit a call whose result gets a new name."""
        name = replace(self._original, calls=self._original.calls + self.program.calls).fresh_name("t")
        self.emit(Call(op, args, tuple(kwargs.items()), name))
        return Ref(name)

    def meta(self, value: Any) -> Any:
        """The meta tensor behind a name; None if it is unknown, or if the value is no name."""
        return Shapes(self.program).names[value.name] if isinstance(value, Ref) else None

    def cast(self, value: Ref, dtype: str) -> Ref:
        """The value in another dtype. An input that nothing else uses is simply declared with it."""
        specs = dict(self.program.inputs)
        uses = [name for call in self._original.calls for name in call.uses] + list(self._original.outputs)
        if value.name in specs and uses.count(value.name) == 1:
            specs[value.name] = replace(specs[value.name], dtype=dtype)
            self.program = replace(self.program, inputs=tuple(specs.items()))
            return value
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
