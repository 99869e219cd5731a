from dataclasses import replace

import pytest
from stored_runs import case, model, result, store

from difftest.report.speedups import speedups_by_backend, speedups_by_model, speedups_by_op
from difftest.results.times import Times


def test_means_leave_out_what_measures_no_work_and_weigh_a_models_calls(tmp_path):
    results = [
        result("a", speedup=2.0),
        result("a", values="special", speedup=2.0),
        result("b", speedup=32.0),
        result("view", speedup=99.0, executed_as="view"),
        result("tiny", speedup=0.01, overhead_only=True),
        result("wrong", speedup=99.0),
        result("wrong", "mismatch", values="special", speedup=99.0),
    ]
    cases = [
        replace(case("a"), models={"bert": 3}),
        replace(case("b", "aten.sin.default"), models={"bert": 1, "vit": 5}),
        *map(case, ("view", "tiny", "wrong")),
    ]
    run = store(tmp_path, results, cases)
    mean = speedups_by_backend(run)["inductor"]
    assert (mean.speedup, mean.cases, mean.left_out) == (pytest.approx(8), 2, {"view": 1, "overhead": 1, "wrong": 1})
    for groups, expected in (
        (speedups_by_op(run), {"aten.neg.default": 2, "aten.sin.default": 32}),
        (speedups_by_model(run), {"bert": 4, "vit": 32}),
    ):
        assert {name: means["inductor"].speedup for name, means in groups.items()} == pytest.approx(expected)


@pytest.mark.parametrize(("ours", "eager", "marked"), [(45, 20, True), (35, 1000, False), (1000, 3, False)])
def test_a_case_is_overhead_only_if_both_sides_are_near_the_floor(ours, eager, marked):
    timed = result()
    Times(ours, eager).fill(timed, floor=Times(30, 2))
    assert timed.overhead_only is marked


def on_gpu(name, ours, eager, floor=1.5, **fields):
    """Its calls take no longer than a trivial op's."""
    timed = result(name, **fields)
    device = Times(ours, eager, eager / ours) if ours else Times()
    Times(50, 25, 0.5, device=device).fill(timed, floor=Times(40, 10, device=Times(floor, floor)))
    return timed


def test_on_a_gpu_means_take_the_devices_own_time_where_it_can_be_trusted(tmp_path):
    results = [
        on_gpu("short", 5, 20),
        on_gpu("trivial", 2, 3),
        on_gpu("unseen", None, None),
        on_gpu("floor unseen", 5, 500, floor=None),
        on_gpu("fell back", 5, 500, cpu_nodes=["Erf"]),
    ]
    assert [each.kernel_speedup for each in results] == [4, 1.5, None, None, 100]
    mean = speedups_by_backend(store(tmp_path, results))["inductor"]
    assert (mean.speedup, mean.cases, mean.left_out) == (pytest.approx(4), 1, {"overhead": 3, "cpu": 1})


def test_a_whole_model_counts_by_its_whole_call(tmp_path):
    run = store(tmp_path, [on_gpu("bert", 5, 20)], [model("bert")])
    assert speedups_by_backend(run)["inductor"].speedup == pytest.approx(0.5)
