"""Constant inputs as the module's buffers, which the exporter writes as initializers."""

from collections.abc import Sequence

from torch import Tensor, fx

from difftest.backend import Program


def buffer_names(program: Program) -> dict[int, str]:
    """By the input's position."""
    return {n: f"constant{n}" for n, (_, spec) in enumerate(program.inputs) if spec.constant}


def hold_constants(module: fx.GraphModule, program: Program, inputs: Sequence[Tensor]) -> None:
    """Change the module in place. It still takes every input, and no longer reads the constant ones."""
    if not (names := buffer_names(program)):
        return
    placeholders = module.graph.find_nodes(op="placeholder")
    for position, name in names.items():
        module.register_buffer(name, inputs[position].clone())
        with module.graph.inserting_after(placeholders[-1]):
            placeholders[position].replace_all_uses_with(module.graph.get_attr(name))
    module.recompile()
