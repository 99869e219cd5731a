"""The nodes of Inductor's final graph, run with eager's kernels."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import inductor_prims
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

aten, prims = torch.ops.aten, torch.ops.prims
_STAND_INS: dict[Any, Any] = {
    prims.convert_element_type.default: lambda tensor, dtype: aten._to_copy.default(tensor, dtype=dtype),
    inductor_prims.force_stride_order: lambda tensor, _: tensor,
    # Inductor lays buffers out as it likes.
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
}


def real(value: Any) -> Any:
    """With the CPU for each device that it names, unless there is a card. The card was then only pretended."""
    return value if torch.cuda.is_available() else tree_map_only(torch.device, lambda _: torch.device("cpu"), value)


def is_random(node: fx.Node) -> bool:
    op = node.target
    draws = (inductor_prims.random, inductor_prims.randint, inductor_prims.seed, inductor_prims.seeds)
    return op in draws or (isinstance(op, OpOverload) and op.overloadpacket in (aten.bernoulli, aten.rand, aten.randn))


def is_collective(node: fx.Node) -> bool:
    """Making one a second time would hang the other ranks."""
    return isinstance(node.target, OpOverload) and node.target.namespace.lstrip("_").startswith(("c10d", "symm_mem"))


def evaluate(node: fx.Node, values: Mapping[fx.Node, Any], copies: bool = False) -> Any:
    """If it `copies`, a call that would write to its first argument writes to a copy."""
    op: Any = node.target
    if getattr(op, "_inductor_lowering_function", False) or is_collective(node):
        raise NotImplementedError(f"eager cannot stand in for {getattr(op, '__name__', op)}")
    args, kwargs = real(fx.node.map_arg((node.args, node.kwargs), values.__getitem__))
    if op is aten.as_strided.default:
        traced, given = node.all_input_nodes[0].meta["val"], values[node.all_input_nodes[0]]
        if (str(traced.stride()), str(traced.storage_offset())) != (str(given.stride()), str(given.storage_offset())):
            raise NotImplementedError("as_strided is given another layout than it was traced with")
    if copies and isinstance(op, OpOverload) and op._schema.is_mutable:
        if op is not aten.copy_.default:
            raise NotImplementedError(f"{op} writes to an argument")
        args = (values[node.all_input_nodes[0]].clone(), *args[1:])
    return _STAND_INS.get(op, op)(*args, **kwargs)


def constant(module: torch.nn.Module, node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def run_graph(
    graph: fx.Graph, module: torch.nn.Module, arguments: list[Any], at: Callable[[fx.Node], None]
) -> Sequence[Any]:
    """As Inductor's own code does, it empties the list, and drops each value after its last use."""
    values: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
    arguments.clear()
    last = {source: node for node in graph.nodes for source in node.all_input_nodes}
    for node in graph.nodes:
        if node.op == "get_attr":
            values[node] = constant(module, node)
        elif node.op == "call_function":
            at(node)
            values[node] = evaluate(node, values)
            for source in (source for source in node.all_input_nodes if last[source] is node):
                del values[source]
    outputs: Any = fx.node.map_arg(graph.output_node().args[0], values.__getitem__)
    return list(outputs)


def constants(graph: fx.Graph, module: torch.nn.Module) -> list[Tensor]:
    found = (constant(module, node) for node in graph.nodes if node.op == "get_attr")
    return [each for each in found if isinstance(each, Tensor)]
