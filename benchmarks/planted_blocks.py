"""A `--setup` file for `models.py`: it scales one value of one block by 0.9, in a lowering or in a graph pass."""

import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import config, lowering
from torch._inductor.graph import GraphLowering

aten = torch.ops.aten
WISH = json.loads(os.environ["PLANTED"])
_ELEMENTWISE = (
    aten.mul.Tensor,
    aten.add.Tensor,
    aten.tanh.default,
    aten.relu.default,
    aten.exp.default,
    aten.where.self,
)
_OPERATORS = (*_ELEMENTWISE, aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default)
_chosen: set[str] = set()


def _victim(graph: fx.Graph) -> fx.Node | None:
    """One of the block's large values. A model's first graph in the wanted pass is the only one to get it."""
    is_backward = any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))
    if _chosen or is_backward != ("backward" in WISH["fault"]):
        return None

    def fits(node: fx.Node) -> bool:
        stack = node.meta.get("fwd_nn_module_stack" if is_backward else "nn_module_stack") or {}
        paths = (re.sub(r"\._modules\['(\w+)'\]", r".\1", path) for path, _ in stack.values())
        value = node.meta.get("val")
        is_large = isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() >= 1024
        return is_large and node.target in _OPERATORS and any(path.endswith(f".{WISH['block']}") for path in paths)

    nodes = [node for node in graph.nodes if fits(node)]
    if not nodes:
        return None
    node = nodes[int(WISH["choice"] * len(nodes))]
    _chosen.add(node.name)
    Path(WISH["note"]).write_text(node.name)
    return node


def scale_in_a_pass(graph: fx.Graph) -> None:
    if (node := _victim(graph)) is not None:
        with graph.inserting_after(node):
            scaled = graph.call_function(aten.mul.Tensor, (node, 0.9))
        scaled.meta["val"] = node.meta["val"] * 0.9
        node.replace_all_uses_with(scaled, lambda user: user is not scaled)


def scale_in_a_lowering() -> None:
    call = GraphLowering.call_function

    def scaled(graph: GraphLowering, *arguments: Any) -> Any:
        if "victim" not in vars(graph):
            vars(graph)["victim"] = _victim(graph.current_node.graph)
        result = call(graph, *arguments)
        return (
            lowering.lowerings[aten.mul.Tensor](result, 0.9) if graph.current_node is vars(graph)["victim"] else result
        )

    GraphLowering.call_function = scaled  # type: ignore[method-assign, assignment]


if "pass" in WISH["fault"]:
    config.post_grad_custom_post_pass = scale_in_a_pass
else:
    scale_in_a_lowering()
