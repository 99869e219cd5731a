"""A program as an FX graph, the form that torch's compilers and exporters take."""

import operator
from typing import Any

import torch
from torch import fx

from difftest.aten.interpret import arguments
from difftest.aten.schema import resolve
from difftest.program import Program


def to_graph(program: Program, device: torch.device | str) -> fx.GraphModule:
    """A module that takes the program's inputs, then its numbers, and returns a tuple of its outputs.

    FX turns the graph into Python source, so the program's own names stay out of it.
    """
    graph = fx.Graph()
    given = (*program.inputs, *program.numbers)
    names: dict[str, Any] = {name: graph.placeholder(f"x{n}") for n, (name, _) in enumerate(given)}
    for call in program.calls:
        args, kwargs = arguments(call, names, torch.device(device))
        node = graph.call_function(resolve(call.op), tuple(args), kwargs)
        if isinstance(call.target, str):
            names[call.target] = node
        else:
            names |= {name: graph.call_function(operator.getitem, (node, n)) for n, name in enumerate(call.names)}
    graph.output(tuple(names[name] for name in program.outputs))
    for node in reversed(graph.nodes):
        if node.target is operator.getitem and not node.users:
            graph.erase_node(node)
    return fx.GraphModule(torch.nn.Module(), graph)
