"""Two right passes for Inductor: one for graphs with a cosine, and one that finds nothing to do."""

import torch
from torch._inductor import config

aten = torch.ops.aten


def mirror(graph):
    for node in graph.find_nodes(op="call_function", target=aten.cos.default):
        with graph.inserting_before(node):
            mirrored = graph.call_function(aten.neg.default, node.args)
        mirrored.meta["val"], node.args = node.meta["val"], (mirrored,)


def idle(graph):
    pass


config.post_grad_custom_post_pass = mirror
config.post_grad_custom_pre_pass = idle
