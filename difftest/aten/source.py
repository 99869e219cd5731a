"""A program as the text of a Python function, for people to read and run."""

import builtins
import keyword
from collections.abc import Mapping
from typing import Any

import torch

from difftest.aten.interpret import arguments
from difftest.aten.schema import resolve
from difftest.program import Program
from difftest.program.nans import float_text

# What a reproducer may bind or import, apart from the program's names.
_TAKEN = frozenset({"aten", "torch", "np", "jax", "jnp", "lax", "onnx", "ort", "sys", "os", "inf", "nan", "inputs"})


class _Name(str):
    """Stands in the source without quotes."""


def safe_names(program: Program) -> dict[str, str]:
    """A Python name for each of the program's: its own, where that is plain and free."""
    own = [name for name, _ in (*program.inputs, *program.numbers)]
    own += [name for call in program.calls for name in call.names]
    names: dict[str, str] = {}
    for name in own:
        is_free = name not in _TAKEN and not keyword.iskeyword(name) and not hasattr(builtins, name)
        spare = (f"v{n}" for n in range(2 * len(own) + 1) if f"v{n}" not in (*own, *names.values()))
        names[name] = name if is_free and name.isascii() and name.isidentifier() and name[0] != "_" else next(spare)
    return names


def literal(value: Any) -> str:
    """Python for an operator's argument. It needs `inf` and `nan` from `math`."""
    if isinstance(value, _Name):
        return str(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    return float_text(value, payload=False) if type(value) is float else repr(value)


def function_source(program: Program, device: str, name: str = "f") -> str:
    """`def f(...)`, which returns a tuple. It needs `aten = torch.ops.aten`, and `inf` and `nan` from `math`."""
    names: Mapping[str, _Name] = {old: _Name(new) for old, new in safe_names(program).items()}
    lines = [f"def {name}({', '.join(names[old] for old, _ in (*program.inputs, *program.numbers))}):"]
    for call in program.calls:
        args, kwargs = arguments(call, names, torch.device(device))
        texts = [
            *map(literal, args),
            *(f"{key}={literal(v)}" for key, v in kwargs.items() if not keyword.iskeyword(key)),
        ]
        texts += [f"**{{{key!r}: {literal(v)}}}" for key, v in kwargs.items() if keyword.iskeyword(key)]
        target = ", ".join(names[old] for old in call.names)
        target += "," if isinstance(call.target, tuple) and len(call.target) == 1 else ""
        overload, _, last = str(resolve(call.op)).rpartition(".")
        op = f"getattr({overload}, {last!r})" if keyword.iskeyword(last) else f"{overload}.{last}"
        lines.append(f"    {f'{target} = ' if target else ''}{op}({', '.join(texts)})")
    outputs = [names[old] for old in program.outputs]
    lines.append(f"    return ({', '.join(outputs)}{',' * (len(outputs) == 1)})")
    return "\n".join(lines) + "\n"
