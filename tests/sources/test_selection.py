import random

import pytest

from difftest.errors import UsageError
from difftest.program import case_id, parse_program, parse_row
from difftest.sources import Case, load, select


def row(op, arguments, *models):
    program = parse_row(op, f"(({arguments},), {{}})")
    return Case(case_id(program), program, "test:1", op, arguments, dict.fromkeys(models, 1))


def chain(name, *ops):
    program = parse_program(
        f"Program: {name}\nx = T([2], f32)\n" + "".join(f"x = {op}(x)\n" for op in ops) + "return x"
    )
    return Case(case_id(program), program, "test:1", aliases=[f"{name}-again"])


CASES = {
    "add": row("aten.add.Tensor", "T([2], f16), T([2], f16)", "TIMM/resnet18"),
    "scalar": row("aten.add.Scalar", "T([2], f16), 1", "TorchBench/resnet18"),
    "addmm": row("aten.addmm.default", "T([2], f16), T([2, 2], f16), T([2, 2], f16)", "HuggingFace/Bert"),
    "norm": row("aten.native_layer_norm.default", "T([2], f16), [2], None, None, 0.1", "HuggingFace/Bert", "net[1]"),
    "chain": chain("sin-cos", "aten.sin", "aten.cos"),
}


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"ops": ["aten.add.Tensor"]}, "add"),
        ({"ops": ["add.tensor"]}, "add"),
        ({"ops": ["aten.add"]}, "add scalar"),
        ({"ops": ["add"]}, "add scalar"),
        ({"ops": ["add*"]}, "add scalar addmm"),
        ({"ops": ["*norm*", "cos"]}, "norm chain"),
        ({"models": ["resnet18"]}, "add scalar"),
        ({"models": ["timm/*"]}, "add"),
        ({"models": ["HuggingFace"]}, "addmm norm"),
        ({"models": ["net[1]"]}, "norm"),
        ({"ops": ["add*"], "models": ["Bert"]}, "addmm"),
        ({"ids": [CASES["add"].id, CASES["norm"].id[:6]]}, "add norm"),
        ({"ids": ["sin-cos"]}, "chain"),
        ({"ids": ["sin-cos-again"]}, "chain"),
        ({"ids": ["sin-*"]}, "chain"),
    ],
)
def test_filters(filters, expected):
    assert {case.id for case in select(CASES.values(), **filters)} == {CASES[name].id for name in expected.split()}


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"ops": ["add", "adddmm"]}, "--op 'adddmm' matches nothing.*did you mean aten.addmm.default"),
        ({"ops": ["layer_norm"]}, "did you mean aten.native_layer_norm.default"),
        ({"ops": ["zzz"]}, "they have aten.add.Scalar, .* and 1 more"),
        ({"models": ["resnet19"]}, "did you mean T.*/resnet18"),
        ({"ids": ["sin-coz"]}, "neither a case's id nor a program's name.*did you mean sin-cos"),
        ({"ids": [""]}, "neither a case's id"),
        ({"ops": ["cos"], "models": ["Bert"]}, "no case passes them all: --op cos --model Bert"),
        ({"limit": 0}, "at least 1"),
    ],
)
def test_a_filter_that_matches_nothing_gives_a_hint(filters, message):
    with pytest.raises(UsageError, match=message):
        select(CASES.values(), **filters)


@pytest.fixture(scope="module")
def bundled():
    return load([]).cases


def test_an_ambiguous_id_is_refused(bundled):
    with pytest.raises(UsageError, match="start of several ids"):
        select(bundled, ids=["a"])


def test_a_limit_covers_every_operator_first(bundled):
    def ops(cases):
        return {call.op for case in cases for call in case.program.calls}

    assert ops(select(bundled, limit=len(ops(bundled)))) == ops(bundled)
    assert len(ops(select(bundled, limit=40))) >= 100


def test_a_limit_covers_kinds_of_call_before_more_sizes():
    sizes = [row("aten.sum.dim_IntList", f"T([{n}, 9], f16), [0]") for n in range(10, 60)]
    others = [
        row("aten.sum.dim_IntList", arguments)
        for arguments in (
            "T([10, 9], f32), [0]",
            "T([10, 9, 9], f16), [0]",
            "T([10, 9], f16, stride=(1, 10)), [0]",
            "T([10, 9], f16, stride=(20, 1)), [0]",
            "T([10, 9], f16, stride=(0, 1)), [0]",
            "T([0, 9], f16), [0]",
            "T([10, 9], f16), [1]",
            "T([10, 9], f16), [0], True",
        )
    ]
    for seed in range(5):
        assert {case.id for case in others} < {case.id for case in select(sizes + others, limit=9, seed=seed)}


def test_longer_programs_cover_as_many_operators_as_they_can():
    ops = ["aten.sin", "aten.cos", "aten.exp"]
    cases = [chain("all", *ops), chain("two", *ops[:2]), chain("other", "aten.neg"), *[chain(op, op) for op in ops]]
    for seed in range(5):
        assert [case.program.name for case in select(cases, limit=2, seed=seed)] == ["all", "other"]


def test_the_order_depends_on_the_seed_alone(bundled):
    everything = select(bundled)
    assert sorted(case.id for case in everything) == sorted(case.id for case in bundled)
    assert select(random.Random(0).sample(bundled, len(bundled))) == everything
    assert select(bundled, seed=1) != everything
    for limit in (1, 200, 10_000):
        assert select(bundled, limit=limit) == everything[:limit]
