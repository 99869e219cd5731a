import threading
from types import SimpleNamespace

import pytest

from difftest.results.outcomes import Outcome, WorkerLost
from difftest.runner.draws import Draws
from difftest.runner.limits import Quiet
from difftest.worker.requests import Expect


@pytest.mark.parametrize(("how", "is_eagers"), [("SIGKILL", False), ("SIGSEGV", True)])
def test_a_reference_that_runs_out_of_memory_is_not_a_crash_of_eager(how, is_eagers):
    def call(label, request):
        if isinstance(request, Expect):
            raise WorkerLost(Outcome("crash", "the process was killed", signal=how))

    draws = Draws(SimpleNamespace(call=call, ways={}), None)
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
