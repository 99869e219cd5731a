"""For --setup: a graph pass that turns a product into a sum, but only in backward graphs."""

import torch
from torch._inductor import config


def products_to_sums(graph):
    if any("tangents" in node.name for node in graph.find_nodes(op="placeholder")):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
            node.target = torch.ops.aten.add.Tensor


config.post_grad_custom_post_pass = products_to_sums
