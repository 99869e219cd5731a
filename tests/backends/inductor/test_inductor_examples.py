"""The programs that are derived from patterns do fire them. No kernel is built."""

from contextlib import suppress

import pytest
import torch
from torch._inductor import config
from torch._inductor.pattern_matcher import (
    Arg,
    CallFunction,
    KeywordArg,
    PatternMatcherPass,
    fwd_only,
    register_graph_pattern,
    register_replacement,
)

from difftest.backend import Target, Watch
from difftest.inputs import draw
from difftest.program import format_program
from difftest_backends.inductor import Inductor
from difftest_backends.inductor.examples import examples
from difftest_backends.inductor.passes import entries_of, pattern_of
from difftest_backends.inductor.switches import building_nothing

aten = torch.ops.aten


def inductor(*variants):
    return Inductor(Target(threads=1, variants=frozenset(variants)))


def fired(backend, program):
    with backend.watching(watch := Watch(is_all=True)), building_nothing(), suppress(Exception):
        backend.compile(program, draw(program))
    return watch.fired


@pytest.mark.parametrize(
    ("name", "variants"),
    [
        ("_sfdp_pattern_14_inference", []),
        ("_sfdp_pattern_2_training", []),
        ("splitwithsizes_cat_replace", []),
        ("scatter_upon_const_tensor", []),
        ("_register_hardtanh_fusion_lowering.fn", ["freezing"]),
    ],
)
def test_an_example_of_inductors_own_fires_its_pattern(name, variants):
    backend = inductor(*variants)
    entries = [entry for entry in backend._record.patterns("cpu", backend._options) if pattern_of(entry).name == name]
    program = next(program for each, program in examples(entries, "cpu") if each == name and not program.later)
    assert name in fired(backend, program)


def swapped_mean(match, x, dims):
    match.replace_by_example(lambda x: x.mean(dims), [x])


def is_half(match):
    return match.kwargs["x"].meta["val"].dtype == torch.float16


def softened(x, y):
    return torch.tanh(x / 7) @ y


def test_a_users_patterns_get_examples_that_meet_their_checks():
    patterns = PatternMatcherPass()
    mean = CallFunction(aten.mean.dim, CallFunction(aten.neg.default, KeywordArg("x")), KeywordArg("dims"))
    register_graph_pattern(mean, extra_check=is_half, pass_dict=patterns)(swapped_mean)
    register_replacement(softened, lambda x, y: x @ y, [torch.ones(2, 2), torch.ones(2, 2)], fwd_only, patterns)
    register_graph_pattern(CallFunction(torch.sin, Arg()), pass_dict=patterns)(is_half)  # no program holds torch.sin

    def derived():
        found = examples(entries_of([patterns]), "cpu")
        return {name: program for name, program in found if program.name is None}  # the written ones have names

    found = derived()
    assert set(found) == {"swapped_mean", "softened"}
    assert list(map(format_program, derived().values())) == list(map(format_program, found.values()))
    with config.patch(post_grad_custom_post_pass=patterns.apply):
        for name, program in found.items():
            assert name in fired(inductor(), program)
