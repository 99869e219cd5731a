"""The passes of a reduction, and their order. None knows a backend."""

import contextlib
import time

from difftest.triage.passes.arguments import plain_arguments, plain_dtypes, plain_layouts
from difftest.triage.passes.calls import drop_calls, drop_outputs
from difftest.triage.passes.case import plain_case
from difftest.triage.passes.locate import locate
from difftest.triage.passes.sizes import SMALL, drop_dimensions, shrink_all, shrink_each, shrink_to_one
from difftest.triage.passes.values import simplify_values
from difftest.triage.reducer import OutOfTime, Reducer

__all__ = ["SMALL", "reduce"]

# Values need no compilation, so they get this many seconds more.
_GRACE = 10


def reduce(reducer: Reducer) -> bool:
    """Returns whether it ended because nothing simpler fails, and not for want of time."""
    try:
        locate(reducer)
        for step in (drop_outputs, drop_calls, plain_case, shrink_all, plain_layouts, plain_dtypes, plain_arguments):
            step(reducer)
        reducer.strict = False
        _to_a_standstill(reducer)
        # A pattern such as a tail may show only in a tensor that is too large to read.
        if any(spec.numel > SMALL for _, spec in reducer.best.program.inputs):
            reducer.loose = True
            shrink_each(reducer)
            reducer.loose = False
        finished = True
    except OutOfTime:
        reducer.strict, finished = False, False
    reducer.deadline = max(reducer.deadline, time.monotonic() + _GRACE)
    with contextlib.suppress(OutOfTime):
        simplify_values(reducer)
    return finished


def _to_a_standstill(reducer: Reducer) -> None:
    """Go round the passes until each has seen the best specimen as it is, so that every need is in its terms."""
    steps = (shrink_all, shrink_to_one, drop_dimensions, shrink_each, drop_outputs, drop_calls, plain_layouts)
    idle = 0
    while True:
        for step in (*steps, plain_dtypes, plain_arguments, plain_case):
            before = reducer.best
            stale = [topic for topic in reducer.needs if topic.startswith(f"{step.__name__} ")]
            earlier = {topic: reducer.needs.pop(topic) for topic in stale}
            try:
                step(reducer)
            except OutOfTime:
                reducer.needs = (earlier if reducer.best is before else {}) | reducer.needs
                raise
            idle = idle + 1 if reducer.best is before else 0
            if idle > len(steps) + 2:
                return
