"""What a case in `train` mode needs beyond its inputs: which have gradients, and the gradients of its outputs."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from difftest.aten import execute
from difftest.aten.shapes import META, meta_tensor, shapes_of, written_inputs
from difftest.inputs.editing import NotRunnable
from difftest.inputs.randomness import random_for
from difftest.inputs.tensors import copies
from difftest.program import DTYPES, Program


def with_gradients(program: Program) -> Program:
    """Unless the program names them, every floating input has a gradient, but for constants and what eager refuses."""
    for call in map(program.at, range(program.times_called)):
        if (sharing := {name for name, spec in call.inputs if spec.shares}) and sharing & written_inputs(call):
            raise NotRunnable("nothing to train: autograd does not see a write to one input through another")
    if any(spec.grad for _, spec in program.inputs):
        return program
    wanted = [name for name, s in program.inputs if DTYPES[s.dtype].kind in ("float", "complex") and not s.constant]
    if shapes_of(program).complete and not _is_differentiable(program, wanted):
        wanted = [name for name in wanted if _is_differentiable(program, [name])]
    if not wanted:
        raise NotRunnable("nothing to train: no input can have a gradient")
    return replace(program, inputs=tuple((name, replace(s, grad=name in wanted)) for name, s in program.inputs))


def _is_differentiable(program: Program, names: Collection[str]) -> bool:
    """Autograd refuses some arguments, such as running statistics, as soon as the operator is called."""
    tensors = [meta_tensor(spec).detach().requires_grad_(name in names) for name, spec in program.inputs]
    try:
        execute(program, [tensor.clone() for tensor in tensors], META)
    except RuntimeError:
        return False
    return True


def cotangents(program: Program, inputs: Sequence[Tensor], device: str) -> list[Tensor]:
    """For each output, the gradient that the backward pass starts from. Raises whatever eager raises.

    They depend on the outputs' shapes and dtypes alone, so a program with its values written out is a whole case.
    """
    names = execute(program, copies(inputs, device), device)
    found = []
    for position, name in enumerate(program.outputs):
        output = names[name]
        if not isinstance(output, Tensor) or output.layout != torch.strided:
            raise NotRunnable(f"nothing to train: the output {name} is not a dense tensor")
        found.append(cotangent(output, position, device))
    return found


def cotangent(output: Tensor, position: int, device: str = "cpu") -> Tensor:
    random = random_for(output.numel(), position, device)
    # Odd eighths are never zero, fit every floating dtype, and are short to write.
    parts = (2 * random.integers(-8, 8, (*output.shape, 2), torch.int8) + 1).float() / 8
    values = torch.view_as_complex(parts) if output.is_complex() else parts[..., 0]
    return torch.empty(output.shape, dtype=output.dtype, device=device).copy_(values)
