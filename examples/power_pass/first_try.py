"""A pass that saves a call of `pow`. It has a bug: see docs/passes.md."""

import torch
from torch._inductor import config
from torch._inductor.pattern_matcher import Arg, CallFunction, Match, PatternMatcherPass, register_graph_pattern

patterns = PatternMatcherPass()
config.post_grad_custom_post_pass = patterns.apply  # type: ignore[assignment]


@register_graph_pattern(CallFunction(torch.ops.aten.pow.Tensor_Scalar, Arg(), 1.5), pass_dict=patterns)
def power_by_root(match: Match, x: torch.fx.Node) -> None:
    match.replace_by_example(lambda x: x * x.sqrt(), [x])
