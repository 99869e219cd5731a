"""The few calls of a long program that a failure lies in, found in few compilations."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from difftest.program import Program
from difftest.triage.passes.calls import cut, returning, wrong_output
from difftest.triage.passes.case import drop_earlier_calls, drop_training, with_gradients_of
from difftest.triage.reducer import Answer, Reducer


def locate(reducer: Reducer) -> None:
    _first_cut(reducer)
    if len(reducer.best.program.calls) > 2:
        if not _first_wrong_result(reducer):
            _shortest_start(reducer)
        _last_calls(reducer)


def _first_cut(reducer: Reducer) -> None:
    """Only what leads to the wrong result, in one call. If that is too much at once, each part by itself."""

    def sliced() -> Program:
        name = wrong_output(reducer)
        return returning(reducer.best, (name,)) if name else reducer.best.program

    subject, program = reducer.outcome.subject, sliced()
    is_gradient = subject is not None and subject["role"] == "gradient"
    wanted = [program.inputs[subject["position"]][0]] if subject and is_gradient else []
    if reducer.attempt(with_gradients_of(program, wanted), earlier={}) is not Answer.SAME:
        drop_earlier_calls(reducer)
        drop_training(reducer)
        reducer.attempt(sliced())


def _first_wrong_result(reducer: Reducer) -> bool:
    """Return every result, and end the program at the first that is wrong. A fault of fusion may not show so."""
    if wrong_output(reducer) is None:
        return False
    best, values = reducer.best, reducer.intermediates()
    names = tuple(name for name, value in values.items() if isinstance(value, Tensor) and value.layout == torch.strided)
    every = reducer.runnable(replace(best.program, outputs=names))
    found = reducer.look(every)
    if every is None or found is None or found.subject is None or found.subject["role"] != "output":
        return False
    name = every.outputs[found.subject["position"]]
    if name not in names:
        return False
    alone = _nearest(reducer, _position(best.program, name), 1)
    return name in best.program.calls[-1].names or any(
        reducer.attempt_start(program) is Answer.SAME for program in (alone, returning(best, (name,)))
    )


def _position(program: Program, name: str) -> int:
    return next(position for position, call in enumerate(program.calls) if name in call.names)


def _shortest_start(reducer: Reducer) -> None:
    """Bisect for the last call that the failure needs."""
    low = 0
    while (count := len(reducer.best.program.calls)) - low > 1:
        middle = (low + count) // 2
        if reducer.attempt_start(cut(reducer, range(middle, count))) is not Answer.SAME:
            low = middle


def _last_calls(reducer: Reducer) -> None:
    """The last call alone on the values that reached it, then with ever more of the calls that made those."""
    count, size = len(reducer.best.program.calls), 1
    while size < count and reducer.attempt(_nearest(reducer, count - 1, size)) is not Answer.SAME:
        size *= 2


def _nearest(reducer: Reducer, last: int, count: int) -> Program | None:
    """That call, and the nearest of those that lead to it."""
    calls = reducer.best.program.calls
    makers = {name: position for position, call in enumerate(calls) for name in call.names}
    found = [last]
    for position in found:
        found += dict.fromkeys(makers[n] for n in calls[position].uses if makers.get(n, last) not in found)
    kept = set(itertools.islice(found, count))
    return cut(reducer, set(range(len(calls))) - kept)
