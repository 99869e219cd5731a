"""A graph pass of your own, loaded into Inductor: difftest run --setup examples/my_pass.py"""

import torch
from torch._inductor import config

aten = torch.ops.aten


def doubling_as_sum(graph: torch.fx.Graph) -> None:
    """x * 2 becomes x + x. Only for floats, since a product can promote an integer and a sum would not."""
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        value, factor = node.args
        if factor == 2 and isinstance(value, torch.fx.Node) and value.meta["val"].is_floating_point():
            node.target, node.args = aten.add.Tensor, (value, value)


config.post_grad_custom_post_pass = doubling_as_sum
