import random
import threading
from types import SimpleNamespace

import pytest

from difftest.registry import choose_backends
from difftest.results.combining import combined, note_agreement
from difftest.results.outcomes import OUT_OF_MEMORY, Outcome, WorkerLost
from difftest.runner.draws import Draws
from difftest.runner.limits import Quiet
from difftest.worker.timing import measure, median_interval


def test_the_interval_holds_the_true_median_95_times_in_100():
    source = random.Random(0)
    for count in (6, 20, 101):
        intervals = [median_interval([source.lognormvariate(0, 1) for _ in range(count)]) for _ in range(2000)]
        assert 0.94 <= sum(low <= 1 <= high for low, high in intervals) / 2000 <= 0.985


def test_speedup_is_eagers_time_over_the_backends():
    fields = measure(lambda: 50.0, lambda: 100.0)
    assert fields == {"time_us": 50, "eager_time_us": 100, "speedup": 2, "speedup_low": 2, "speedup_high": 2}


@pytest.mark.parametrize(("how", "is_eagers"), [("SIGKILL" + OUT_OF_MEMORY, False), ("SIGSEGV", True)])
def test_a_reference_that_runs_out_of_memory_is_not_a_crash_of_eager(how, is_eagers):
    def call(label, method, *args):
        if method == "expect":
            raise WorkerLost("crash", f"the process was killed by {how}")

    draws = Draws(SimpleNamespace(call=call), None)
    assert draws.run(("normal", 0), []).verdict == "skipped"
    assert ("eager" in draws.ended) == is_eagers


def test_timing_waits_for_other_lanes():
    quiet, events = Quiet(), []

    def time():
        with quiet.timing():
            events.append("timed")

    with quiet.working():
        thread = threading.Thread(target=time)
        thread.start()
        thread.join(0.2)
        events.append("worked")
    thread.join()
    assert events == ["worked", "timed"]


def test_a_profiles_result_is_its_worst_draw_with_the_largest_figures():
    found = combined(
        [
            Outcome("match", {"max_ulp": 9.0}),
            Outcome("mismatch", {"max_ulp": 1.0, "reason": "lost", "draw": "NaN in x"}),
            Outcome("imprecise", {"max_ulp": None, "reason": "narrow", "draw": "huge values"}),
        ]
    )
    assert (found.verdict, found.fields["reason"], found.fields["max_ulp"]) == ("mismatch", "with NaN in x, lost", 9)


@pytest.mark.parametrize(
    ("agreeing", "matching", "suspected"),
    [
        (["inductor", "xla"], [], True),
        (["inductor", "inductor+dynamic"], [], False),
        (["inductor", "xla"], ["ort"], False),
    ],
)
def test_eager_is_suspected_only_if_independent_compilers_agree_against_it(agreeing, matching, suspected):
    outcomes = {name: Outcome("mismatch", {"reason": "", "worst": {"value": "3"}}) for name in agreeing}
    outcomes |= {name: Outcome("match") for name in ["eager", *matching]}
    note_agreement(outcomes, {name: name.split("+")[0] for name in outcomes})
    assert ("eager is suspected" in outcomes["inductor"].fields["reason"]) == suspected


def test_an_option_goes_to_a_backends_variants_or_to_the_one_named():
    specs = choose_backends(
        "inductor, inductor+dynamic,ort", ["inductor.cpp.simdlen=1", "inductor+dynamic.a=b=c", "ort.x=1"]
    )
    assert {spec.label: spec.options for spec in specs} == {
        "eager": {},
        "inductor": {"cpp.simdlen": "1"},
        "inductor+dynamic": {"cpp.simdlen": "1", "a": "b=c"},
        "onnxruntime": {"x": "1"},
    }


def test_eager_is_called_wrong_when_the_compilers_side_with_the_reference():
    outcomes = {"eager": Outcome("mismatch", {"reason": "off"}), "xla": Outcome("match")}
    note_agreement(outcomes, {name: name for name in outcomes})
    assert outcomes["eager"].fields["reason"] == "off; eager is the wrong one: the reference agrees with xla"
