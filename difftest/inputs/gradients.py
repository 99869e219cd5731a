"""Giving a backward call's gradient the shape that its forward call would produce."""

from dataclasses import replace
from typing import Any

import torch

from difftest.aten import InvalidCall, flatten, resolve, traits
from difftest.aten.schema import parameters
from difftest.aten.shapes import META, Shapes
from difftest.inputs.editing import recorded
from difftest.inputs.tensors import restride
from difftest.program import Program, Ref

_GRADIENTS = ("grad_output", "grad_in", "grad_out", "grad", "indices")
# What a forward operator's parameter may be called in its backward.
_ALSO_CALLED = {"self": "input", "input": "self", "dimension": "dim"}


def _forward_shape(name: str, arguments: dict[str, Any]) -> tuple[int, ...] | None:
    sizes = arguments.get("input_sizes", arguments.get("input_size"))
    given = {"bias": None} | ({} if sizes is None else {"self": torch.empty(sizes, device=META)}) | arguments
    for overload in ("default", "Tensor", "int"):
        try:
            forward = resolve(f"aten.{name}.{overload}")
            keys = {key: key if key in given else _ALSO_CALLED.get(key) for key in parameters(forward)}
            return tuple(flatten(forward(**{key: given[at] for key, at in keys.items() if at in given}))[0].shape)
        except (InvalidCall, RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError):
            continue
    return None


def refit_gradients(program: Program) -> Program:
    """After a change of sizes or arguments. Only gradients, and pooling indices, that are inputs can follow."""
    for position, call in enumerate(program.calls):
        if (forward := traits.forward_name(call.op)) is None:
            continue
        shapes = Shapes(replace(program, calls=program.calls[:position]))
        shape = _forward_shape(forward, vars(shapes.arguments(call)))
        refs = (vars(recorded(call)).get(name) for name in _GRADIENTS)
        names = {ref.name for ref in refs if isinstance(ref, Ref)}
        inputs = tuple(
            (name, restride(spec, shape) if name in names and shape and len(shape) == len(spec.shape) else spec)
            for name, spec in program.inputs
        )
        program = replace(program, inputs=inputs)
    return program
