"""What counts as a change between two runs."""

import random
from dataclasses import replace

import pytest
from stored_runs import result, store

from difftest.ci.compare import compare_runs
from difftest.errors import UsageError


@pytest.fixture
def compare(tmp_path_factory):
    def compare(old, new, **settings):
        runs = store(tmp_path_factory.mktemp("old"), old), store(tmp_path_factory.mktemp("new"), new, **settings)
        return compare_runs(*runs, "old", "new")

    return compare


def kinds(comparison):
    return [(change.kind, change.regression) for change in comparison.changes]


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ({}, {"verdict": "mismatch"}, ("broken", True)),
        ({}, {"verdict": "error"}, ("broken", True)),
        ({"verdict": "error"}, {"verdict": "mismatch"}, ("broken", True)),
        ({}, {"verdict": "mismatch", "known": "it"}, ("broken", False)),
        ({}, {"verdict": "crash", "flaky": True}, ("flaky", False)),
        ({"verdict": "crash", "flaky": True}, {}, ("flaky", False)),
        ({"verdict": "mismatch"}, {}, ("fixed", False)),
        ({"verdict": "mismatch"}, {"verdict": "crash"}, ("fails differently", False)),
        ({"verdict": "mismatch"}, {"verdict": "mismatch", "kind": "dtype"}, ("fails differently", False)),
        ({"verdict": "mismatch"}, {"verdict": "mismatch"}, None),
        ({}, {"verdict": "unsupported"}, ("no longer compared", True)),
        ({"verdict": "mismatch"}, {"verdict": "skipped"}, ("no longer compared", False)),
        ({"verdict": "unsupported"}, {}, ("newly compared", False)),
        ({"ref_max_ulp": 1.0}, {"verdict": "imprecise", "ref_max_ulp": 40.0}, ("less accurate", True)),
        ({"ref_max_ulp": 30.0}, {"verdict": "imprecise", "ref_max_ulp": 40.0}, None),
        ({"ref_max_ulp": 1.0}, {"ref_max_ulp": 40.0}, ("less accurate", False)),
        ({"ref_max_ulp": 0.0}, {"ref_max_ulp": 1.0}, None),
        ({"verdict": "imprecise", "ref_max_ulp": 40.0}, {"ref_max_ulp": 1.0}, ("more accurate", False)),
    ],
)
def test_changes_of_verdict_and_accuracy(compare, old, new, change):
    assert kinds(compare([result(**old)], [result(**new)])) == ([change] if change else [])


def test_one_sided_cases_and_other_versions_are_named(compare):
    found = compare([result("a"), result("b")], [result("a"), result("c", "crash")], torch="2.14.1")
    assert (found.only_old, found.only_new) == ({"inductor": ["b"]}, {"inductor": ["c"]})
    assert kinds(found) == [("new finding", False)]
    assert found.differences == ['versions.inductor.torch ("2.13.0", then "2.14.1")']


def test_runs_that_share_only_eager_are_refused(compare):
    eager = result(backend="eager")
    with pytest.raises(UsageError, match="no case in common"):
        compare([eager, result()], [eager, result(backend="xla"), result(backend="tvm")])


def timed(name, time, eager=1000.0, spread=1.02):
    speedup = eager / time
    interval = {"speedup_low": speedup / spread, "speedup_high": speedup * spread}
    return result(name, time_us=time, eager_time_us=eager, speedup=speedup, **interval)


def noisy(seed, noise):
    """Tight intervals around times that a load scales together, and that each stray on their own too."""
    draw = random.Random(seed).lognormvariate
    loads = [draw(0, noise) for _ in range(300)]
    return [timed(str(n), 900 * load * draw(0, noise), 1000 * load * draw(0, noise)) for n, load in enumerate(loads)]


@pytest.mark.parametrize("noise", [0.02, 0.2, 0.6])
def test_noise_between_runs_is_no_change(compare, noise):
    assert kinds(compare(noisy(1, noise), noisy(2, noise))) == []


def test_a_real_change_of_speed_stands_out_of_the_noise(compare):
    found = compare(noisy(1, 0.05), [timed("0", 2700), timed("1", 300), *noisy(2, 0.05)[2:]])
    assert [(c.case, c.kind, c.regression) for c in found.changes] == [("0", "slower", True), ("1", "faster", False)]


def test_a_slower_kernel_shows_on_a_gpu_although_the_call_hides_it(compare):
    def on_gpu(name, time, **fields):
        ratio = dict.fromkeys(["kernel_speedup", "kernel_speedup_low", "kernel_speedup_high"], 10 / time)
        return replace(timed(name, 60 + time, 30), device_time_us=time, eager_device_time_us=10, **ratio, **fields)

    old = [on_gpu(str(n), 10) for n in range(20)]
    (change,) = compare(old, [on_gpu("0", 30), on_gpu("1", 30, cpu_nodes=["Erf"]), *old[2:]]).changes
    assert (change.case, change.kind) == ("0", "slower") and "10 us on the GPU, then 30" in change.detail


def test_a_wait_for_a_core_is_no_slowdown_where_eager_waits_too(compare):
    old = [timed(str(n), 70, 15) for n in range(50)]
    assert kinds(compare(old, [timed("0", 3200, 15), *old[1:]])) == [("slower", True)]
    assert kinds(compare(old, [timed("0", 3200, 15), timed("1", 70, 3000), *old[2:]])) == []


def test_a_slowdown_of_every_case_is_not_taken_for_noise(compare):
    old, new = ([timed(str(n), time) for n in range(20)] for time in (1000, 2000))
    assert kinds(compare(old, new)) == [("slower", True)] * 20


@pytest.mark.parametrize(
    ("old", "new", "settings"),
    [
        (timed("a", 10), timed("a", 60), {}),
        (timed("a", 1000), timed("a", 1000, eager=200), {}),
        (timed("a", 1000), timed("a", 5000, eager=5000), {}),
        (timed("a", 69, 15), timed("a", 3227, 15, spread=1.7), {}),
        (timed("a", 1000), timed("a", 5000), {"hardware": "another"}),
    ],
    ids=["tiny", "eager got faster", "busy machine", "disturbed", "other hardware"],
)
def test_what_is_no_slowdown(compare, old, new, settings):
    assert kinds(compare([old], [new], **settings)) == []
