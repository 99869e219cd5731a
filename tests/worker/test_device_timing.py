"""The real profiler, with the CPU's operators in place of a GPU's kernels."""

import time

import pytest
import torch

from difftest.backend import Executable
from difftest.results.times import Times
from difftest.worker.device_timing import Event, Profiler, busy, calls_in
from difftest.worker.timing import Clock

X, ONE = torch.ones(64), torch.ones(1)


def measure(*runs, mark=ONE.sign_):
    """Like a flush of the L2 cache, an operator runs between the calls."""
    clocks = (Clock(Executable(run), lambda: X, False, lambda: None, lambda _: None, X.sum) for run in runs)
    return Profiler("cpu", mark, "aten::sign_").measure(*clocks)


def test_the_time_is_that_of_the_work_and_not_of_the_call():
    def slow_to_launch(x):
        time.sleep(0.02)
        return x.neg()

    times = measure(slow_to_launch, torch.neg)
    assert 0 < times.time < 20_000 and times.low <= times.speedup == times.eager / times.time <= times.high


def test_a_backend_whose_work_the_profiler_cannot_see_has_no_times():
    array = X.numpy()
    assert measure(lambda _: -array, torch.neg) == Times()


def test_calls_that_differ_in_their_records_have_no_times():
    counts = iter([1, 1, 2, *[1] * 20])
    assert measure(lambda x: [x.neg() for _ in range(next(counts))], torch.neg) == Times()


def test_losing_a_sessions_first_records_costs_nothing():
    marks = iter([lambda: None] * 20)
    assert measure(torch.neg, torch.neg, mark=lambda: next(marks, ONE.sign_)()).speedup


def trace(text):
    return [Event(10 * n, 10 * n + 5, letter == "|") for n, letter in enumerate(text)]


@pytest.mark.parametrize("lost", [n for n, letter in enumerate("||f|k||f|k||") if n > 2 and letter != "f"])
def test_a_lost_record_never_makes_the_flush_pass_for_a_call(lost):
    events = trace("||f|k||f|k||")
    assert calls_in(events, 2) == [[events[4]], [events[9]]]
    assert calls_in(events[:lost] + events[lost + 1 :], 2) is None


def test_kernels_on_several_streams_count_once_and_gaps_not_at_all():
    assert busy([Event(0, 4000), Event(1000, 2000), Event(3000, 5000), Event(9000, 10_000)]) == 6
