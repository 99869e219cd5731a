"""Running a program's forward and backward passes with torch's autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from difftest.aten.shapes import written_inputs
from difftest.program import Program


def with_backward(program: Program, forward: Callable[..., Any]) -> Callable[[Sequence[Any]], Any]:
    """A function of one call's arguments. `forward` takes the inputs and the numbers, and returns the outputs.

    In `train` mode the arguments end with a cotangent for each output, and the results with the gradients.
    """
    if program.mode == "eval":
        return lambda arguments: forward(*arguments)
    count, names = len(program.inputs) + len(program.numbers), written_inputs(program)
    written = {n for n, (name, _) in enumerate(program.inputs) if name in names}
    wanted = program.gradients

    def step(arguments: Sequence[Any]) -> list[Any]:
        given, leaves = list(arguments[:count]), []
        for n in written.difference(wanted):
            given[n] = given[n].detach()  # it may be given a history, which the next call must not see
        with torch.enable_grad():
            for n in wanted:
                # Autograd lets nothing write to a leaf, so such an input is a copy of one, in the memory that it had.
                leaves.append((given[n].clone() if n in written else given[n].detach()).requires_grad_())
                given[n] = given[n].detach().copy_(leaves[-1]) if n in written else leaves[-1]
            outputs = forward(*given)
            pairs = [(y, g) for y, g in zip(outputs, arguments[count:], strict=False) if getattr(y, "requires_grad", 0)]
            roots, cotangents = [y for y, _ in pairs], [g for _, g in pairs]
            gradients = (
                torch.autograd.grad(roots, leaves, cotangents, allow_unused=True) if pairs else [None] * len(leaves)
            )
        return [*outputs, *gradients]

    return step
