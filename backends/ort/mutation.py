"""Writes to inputs, as extra outputs. An ONNX model is a pure function, and the exporter drops such writes."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from difftest.backend import Declined, bind, flatten, written


def expose_writes(module: fx.GraphModule, inputs: Sequence[Tensor]) -> list[int]:
    """Make the module also return each input that it may write to, and give the positions of those inputs."""
    graph = module.graph
    _check_layouts(graph, inputs)
    _unroll_metadata_writes(graph)
    placeholders = list(graph.find_nodes(op="placeholder"))
    bases = {_base(target) for node in graph.nodes for target in _written_by(node)}
    positions = [position for position, node in enumerate(placeholders) if node in bases]
    output = graph.output_node()
    output.args = ((*flatten(output.args), *(placeholders[position] for position in positions)),)
    module.recompile()
    return positions


def _check_layouts(graph: fx.Graph, inputs: Sequence[Tensor]) -> None:
    if all(tensor.is_contiguous() and tensor.storage_offset() == 0 for tensor in inputs):
        return
    for node in graph.nodes:
        if isinstance(node.target, OpOverload) and "as_strided" in node.target.name():
            raise Declined(f"{node.target} depends on the layout of a strided input, and ONNX takes dense copies")


def _written_by(node: fx.Node) -> list[fx.Node]:
    if not isinstance(node.target, OpOverload):
        return []
    arguments = bind(node.target, node.args, node.kwargs)
    values = flatten([arguments[name] for name in written(node.target, arguments)])
    return [value for value in values if isinstance(value, fx.Node)]


def _base(node: fx.Node) -> fx.Node:
    """The node whose memory this one may share. One too many only costs an output that equals its input."""
    while node.all_input_nodes:
        if isinstance(node.target, OpOverload):
            # `_unsafe_view` and `unsafe_split` are views whose schemas deny it.
            if "unsafe_" not in node.target.name() and all(r.alias_info is None for r in node.target._schema.returns):
                break
        elif node.target is not operator.getitem:
            break
        node = (_written_by(node) or node.all_input_nodes)[0]
    return node


def _unroll_metadata_writes(graph: fx.Graph) -> None:
    """Turn `unsqueeze_` and its kin into views that later calls read: export cannot reshape an input in place."""
    first_name: dict[fx.Node, fx.Node] = {}  # an in-place call returns the very tensor that it was given
    latest: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        for source in node.all_input_nodes:
            if (view := latest.get(first_name.get(source, source))) is not None:
                node.replace_input_with(source, view)
        if not isinstance(op := node.target, OpOverload) or not op._schema.name.endswith("_"):
            continue
        if not (targets := _written_by(node)):
            continue
        first_name[node] = first_name.get(targets[0], targets[0])
        packet = getattr(torch.ops.aten, op._opname.removesuffix("_"), None)
        names = [argument.name for argument in op._schema.arguments]
        for name in packet.overloads() if packet is not None and torch.Tag.inplace_view in op.tags else ():
            twin = getattr(packet, name)
            if twin.is_view and [argument.name for argument in twin._schema.arguments] == names:
                node.target = twin
                latest[first_name[node]] = node
                break
