"""What Inductor's adapter says has fired. Most cases stop before their kernels are built."""

from contextlib import suppress

import pytest
import torch
from lab import check
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.pattern_matcher import (
    Arg,
    CallFunction,
    PatternMatcherPass,
    fwd_only,
    joint_fwd_bwd,
    register_graph_pattern,
    register_replacement,
)

from difftest.backend import Model, Pass, Target, Watch
from difftest.inputs import draw
from difftest.program import parse_program
from difftest_backends.inductor import Inductor

aten = torch.ops.aten
SINE = "x = T([8], f32)\nr = aten.sin.default(x)\nreturn r"
EXP = SINE.replace("sin", "exp")
THRICE = "x = T([8], f32)\nr = aten.mul.Tensor(x, 3)\nreturn r"


def inductor(*variants):
    return Inductor(Target(threads=1, variants=frozenset(variants)))


def fired(text, *variants):
    backend, program, watch = inductor(*variants), parse_program(text), Watch(is_all=True)
    with backend.watching(watch), suppress(Exception):
        backend.compile(program, draw(program))
    return watch.fired


def nodes(graph, target=aten.sin.default):
    return graph.find_nodes(op="call_function", target=target)


def sine_as_cosine(graph):
    for node in nodes(graph):
        node.target = aten.cos.default


class SineAsCosine(CustomGraphPass):
    def __call__(self, graph):
        sine_as_cosine(graph)

    def uuid(self):
        return "1"


def rebuild(graph):
    for node in nodes(graph):
        with graph.inserting_after(node):
            node.replace_all_uses_with(graph.node_copy(node))
        graph.erase_node(node)


def as_float(graph):
    for node in nodes(graph, aten.mul.Tensor):
        node.args = (node.args[0], float(node.args[1]))


def broken(graph):
    assert not nodes(graph)


@pytest.mark.parametrize(
    ("hook", "function", "text", "names"),
    [
        ("post_grad_custom_post_pass", sine_as_cosine, SINE, {"sine_as_cosine"}),
        ("post_grad_custom_post_pass", sine_as_cosine, EXP, set()),
        ("post_grad_custom_pre_pass", SineAsCosine(), SINE, {"SineAsCosine"}),
        ("joint_custom_pre_pass", lambda graph: sine_as_cosine(graph), SINE, {"joint_custom_pre_pass"}),
        ("pre_grad_custom_pass", sine_as_cosine, SINE, {"sine_as_cosine"}),
        ("post_grad_custom_post_pass", rebuild, SINE, set()),
        ("post_grad_custom_post_pass", as_float, THRICE, {"as_float"}),
        ("post_grad_custom_post_pass", broken, SINE, {"broken"}),
    ],
)
def test_a_custom_pass_fires_only_if_it_changes_the_graph_or_raises(hook, function, text, names):
    with config.patch({hook: function}):
        assert fired(text) == names


def backwards(schedule):
    return schedule[::-1]


def test_a_pass_of_the_scheduler():
    with config.patch(_pre_fusion_custom_pass=backwards):
        assert fired(SINE) == set()
        assert "backwards" in fired("y = T([3], f32)\ns = aten.exp.default(y)\n" + SINE + ", s")


def swap(match, x):
    match.replace_by_example(torch.cos, [x])


def hesitate(match, x):
    pass


def exponential(x):
    return torch.exp(x)


def test_patterns_go_by_their_functions_and_one_that_no_pass_applies_is_listed():
    patterns, forgotten = PatternMatcherPass("mine"), PatternMatcherPass()
    for handler in (hesitate, swap):
        register_graph_pattern(CallFunction(aten.sin.default, Arg()), pass_dict=patterns)(handler)
    register_replacement(exponential, lambda x: torch.expm1(x) + 1, [torch.ones(2)], fwd_only, patterns)
    register_graph_pattern(CallFunction(aten.tan.default, Arg()), pass_dict=forgotten)(as_float)
    with config.patch(post_grad_custom_post_pass=patterns.apply):
        assert fired(SINE) == {"mine", "swap"}
        assert fired(EXP) == {"mine", "exponential"}
        passes = inductor().passes()
    assert {Pass(name, True) for name in ("mine", "swap", "hesitate", "exponential", "as_float")} <= set(passes)
    assert {Pass("remove_noop_ops"), Pass("pointless_view"), Pass("_sfdp_pattern_1_inference")} <= set(passes)


def test_inductors_own_passes_and_patterns():
    assert fired("x = T([4, 2], f32)\nv = aten.view.default(x, [4, 2])\nr = aten.sin.default(v)\nreturn r") & {
        "pointless_view",
        "remove_noop_ops",
    }
    folds = (
        "w = T([8], f32, constant=True)\nx = T([8], f32)\ne = aten.exp.default(w)\nr = aten.mul.Tensor(x, e)\nreturn r"
    )
    assert "constant_fold" in fired(folds, "freezing") - fired(folds)
    assert Pass("constant_fold") in inductor("freezing").passes()


def test_the_graph_of_a_pattern_is_not_the_cases():
    backend, watch, before = inductor(), Watch(), counters["inductor"]["pattern_matcher_count"]
    with backend.watching(watch):
        joint_fwd_bwd(lambda x: x.view(2, 2).view(4).sin(), [torch.ones(4, requires_grad=True)])
    assert counters["inductor"]["pattern_matcher_count"] > before and watch.fired == set()


def when_dynamic(graph):
    if any(isinstance(node.meta.get("val"), torch.SymInt) for node in graph.nodes):
        as_float(graph)


def test_a_later_call_that_compiles_again():
    with config.patch(post_grad_custom_post_pass=when_dynamic):
        assert fired(THRICE) == set()
        outcome = check(inductor(), THRICE + "\nCall: x = T([9], f32)")
    assert (outcome.verdict, outcome.fired) == ("match", ["when_dynamic"])


def test_watching_leaves_the_code_as_it_is():
    backend, program = inductor("dynamic"), parse_program(THRICE)
    with config.patch(post_grad_custom_post_pass=as_float):
        plain = backend.compile(program, draw(program)).code
        with backend.watching(Watch()):
            watched = backend.compile(program, draw(program)).code
    assert plain.partition("\n")[2] == watched.partition("\n")[2] != ""


def test_a_hit_in_the_cache_of_graphs_loses_nothing():
    backend = inductor()
    with config.patch(post_grad_custom_post_pass=SineAsCosine()), torch.no_grad():
        for _ in range(2):
            module, watch, hits = torch.nn.Module(), Watch(), counters["inductor"]["fxgraph_cache_hit"]
            module.forward = lambda x: x.sin()
            compiled = backend.compile_model(Model(module, "eval", list, lambda kind: kind()))
            for _ in range(2):
                torch._dynamo.reset()
                with compiled.conditions(), backend.watching(watch):
                    compiled.call(torch.ones(8))
            assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1 and watch.fired == {"SineAsCosine"}
