"""Programs to text, and the hash of that text."""

import functools
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from difftest.program.model import DTYPES, Call, Changes, Program, Ref, Scalar, Symbol, TensorSpec
from difftest.program.nans import float_text, has_payload


def format_value(value: Any, show: Callable[[str], str] = str) -> str:
    """A value as the parser reads it. `show` gives the text for a name."""
    kind = type(value)
    if kind is tuple:
        return f"[{', '.join([format_value(item, show) for item in value])}]"
    if kind is Ref:
        return show(value.name)
    if kind is Symbol:
        return str(value.name)
    if kind is TensorSpec:
        text = _layout(value.shape, value.dtype, value.stride, value.offset)
        if value.data is not None:
            text += f", data={value.data.digest!r}" + (f", file={value.data.file!r}" if value.data.file else "")
        text += ", grad=True" * value.grad + ", constant=True" * value.constant
        text += f", shares={show(value.shares)}" if value.shares else ""
        if value.values is not None:
            text += f", values=[{', '.join(map(format_number, value.values))}]"
        return f"T({text})"
    return format_number(value, payload=False) if kind in (float, complex) else repr(value)


def format_number(value: Scalar, payload: bool = True) -> str:
    """An element of a tensor, bit for bit."""
    if isinstance(value, complex):
        return f"complex({float_text(value.real, payload)}, {float_text(value.imag, payload)})"
    return float_text(value, payload) if isinstance(value, float) else repr(value)


@functools.lru_cache(maxsize=2**15)
def _layout(shape: tuple[int, ...], dtype: str, stride: tuple[int, ...] | None, offset: int) -> str:
    text = f"{list(shape)}, {dtype}"
    if stride is not None:
        text += f", stride={stride}"
    return f"{text}, offset={offset}" if offset else text


def _statement(call: Call, show: Callable[[str], str]) -> str:
    arguments = [format_value(value, show) for value in call.args]
    arguments += [f"{key}={format_value(value, show)}" for key, value in call.kwargs]
    text = f"{call.op}({', '.join(arguments)})"
    if not call.names:
        return text
    lone = "," if isinstance(call.target, tuple) and len(call.target) == 1 else ""
    return f"{', '.join(map(show, call.names))}{lone} = {text}"


def _body(program: Program, show: Callable[[str], str]) -> str:
    lines = [] if program.mode == "eval" else [f"Mode: {program.mode}"]
    lines += [f"Autocast: {program.autocast}"] if program.autocast else []
    lines += [f"{show(name)} = {format_value(value, show)}" for name, value in (*program.inputs, *program.numbers)]
    lines += [_statement(call, show) for call in program.calls]
    lines.append(f"return {', '.join(map(show, program.outputs))}".rstrip())
    lines += [f"Call: {format_changes(changes, show)}".rstrip() for changes in program.later]
    return "\n".join(lines) + "\n"


def format_changes(changes: Changes, show: Callable[[str], str] = str) -> str:
    """The arguments in which a later call differs. The input's declaration says whether it has a gradient."""
    plain = ((name, replace(v, grad=False) if isinstance(v, TensorSpec) else v) for name, v in changes)
    return ", ".join(f"{show(name)} = {format_value(value, show)}" for name, value in plain)


def format_line(programs: Iterable[Program]) -> str:
    """The first line of a file of these programs: the earliest format that can hold them."""
    return f"Format: {max(map(_earliest_format, programs), default=1)}\n"


def _earliest_format(program: Program) -> int:
    has_roles = any(spec.grad or spec.constant or spec.shares for _, spec in program.inputs)
    called = 2 if program.numbers or program.later or program.mode != "eval" or has_roles else 1
    specs = [spec for changes in (program.inputs, *program.later) for _, spec in changes if type(spec) is TensorSpec]
    payloads = any(has_payload(value) for spec in specs for value in spec.values or ())
    return max([4 if program.autocast or payloads else called, *(DTYPES[dtype].since for dtype in program.dtypes)])


def format_program(program: Program) -> str:
    """The program in `.prog` notation."""
    return ("" if program.name is None else f"Program: {program.name}\n") + _body(program, str)


def format_row(program: Program) -> tuple[str, str] | None:
    """The op and args of the trace row that equals the program, or None if no row does."""
    call, *others = program.calls
    if others or not call.names or call.names != program.outputs or program.later or program.numbers:
        return None
    if program.autocast:
        return None
    if call.uses != tuple(name for name, spec in program.inputs if not spec.shares):
        return None
    specs = dict(program.inputs)

    def text(value: Any) -> str:
        return format_value(value, lambda name: format_value(specs[name]))

    args = ", ".join(map(text, call.args)) + ("," if len(call.args) == 1 else "")
    kwargs = ", ".join(f"{key!r}: {text(value)}" for key, value in call.kwargs)
    return call.op, f"(({args}), {{{kwargs}}})"


def case_id(program: Program) -> str:
    """A hash of what the program does, whatever its names and spacing. Stored runs depend on it: it never changes."""
    numbered: dict[str, str] = {}
    text = _body(program.with_data_in(None), lambda name: numbered.setdefault(name, f"v{len(numbered)}"))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
