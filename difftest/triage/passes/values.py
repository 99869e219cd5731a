"""Simple values, wherever the failure does not need others."""

import torch
from torch import Tensor

from difftest.inputs.nans import narrowed, odd_nans, widened
from difftest.oracle.judge.elements import same_bits
from difftest.program.printing import format_number
from difftest.triage.features import value_traits
from difftest.triage.reducer import Answer, Reducer
from difftest.triage.specimen import numbers

_FEW = 64
_MOST_TRIES = 64


def simplify_values(reducer: Reducer) -> None:
    best = reducer.best
    if best.earlier:
        _simplify_earlier(reducer)
    every = {name: _simple(best.values[name])[0] for name in best.free}
    if len(every) < 2 or reducer.attempt_values(every) is not Answer.SAME:
        for name in best.free:
            _simplify(reducer, name)


def _simplify_earlier(reducer: Reducer) -> None:
    """The last call's own values where they fit, or else simple ones that differ from those it will get."""
    last, calls = reducer.best, reducer.best.each_call[:-1]
    fits = [[n for n in call.free if call.values[n].shape == last.values[n].shape] for call in calls]
    if any(fits):
        answer = reducer.attempt_values({}, [{name: last.values[name] for name in names} for names in fits])
        reducer.note("values earlier", "only if the earlier call has other values" * (answer is Answer.RIGHT))
    answer = reducer.attempt_values({}, [{n: _simple(call.values[n])[-1] for n in call.free} for call in calls])
    if answer is Answer.RIGHT:
        traits = {trait for call in calls for name in call.free for trait in value_traits(call.values[name])}
        reducer.note("values earlier", f"only with {' and '.join(sorted(traits)) or 'some values'} in an earlier call")


def _simplify(reducer: Reducer, name: str) -> None:
    start = reducer.best.values[name]
    # Each try then takes a compilation.
    is_costly = bool(reducer.best.earlier) or dict(reducer.best.program.inputs)[name].constant
    answers = []
    for simple in _simple(start)[: 1 if is_costly else None]:
        answers.append(reducer.attempt_values({name: simple}))
        if answers[-1] is Answer.SAME:
            return
    left = list(range(start.numel())) if is_costly else _replace_runs(reducer, name, _simple(start)[0])
    if len(left) <= _FEW and start.is_floating_point() and not is_costly:
        _round(reducer, name, left)
    if answers[0] is Answer.RIGHT:
        reducer.note(f"values {name}", _need(name, reducer.best.values[name].flatten()[left]))
    if start.is_floating_point():
        _plain_nans(reducer, name)


def _plain_nans(reducer: Reducer, name: str) -> None:
    values = reducer.best.values[name]
    if (odd := odd_nans(values)).any():
        plain = narrowed(widened(values).masked_fill(odd, torch.nan), values.dtype)
        if reducer.attempt_values({name: plain}) is Answer.RIGHT:
            shown = format_number(numbers(values)[int(odd.flatten().nonzero()[0])])
            reducer.note(f"values {name}", f"only with the bits of {shown} in {name} (nan is right)")


def _simple(like: Tensor) -> list[Tensor]:
    """Counting up is the easiest to follow, but long tensors are written shortest as one value."""
    counting = torch.arange(like.numel()).view(like.shape) % (2 if like.dtype == torch.bool else _FEW) + 1
    counting = counting == 1 if like.dtype == torch.bool else counting
    ones = torch.ones(like.shape)
    order = [counting, ones, -counting.long()] if like.numel() <= _FEW else [ones, (counting.long() - 1) % 4 + 1]
    return [values.to(like.dtype) for values in order]


def _replace_runs(reducer: Reducer, name: str, simple: Tensor) -> list[int]:
    """Put simple values in ever shorter runs of elements. Returns the places that keep their own."""
    runs, tries = [(0, simple.numel())], 0
    kept: list[int] = []
    while runs:
        start, stop = runs.pop(0)
        current = reducer.best.values[name]
        values = current.flatten().clone()
        values[start:stop] = simple.flatten()[start:stop]
        if same_bits(values, current.flatten()):
            continue
        tries += 1
        if 1 < tries <= _MOST_TRIES and reducer.attempt_values({name: values.view(simple.shape)}) is Answer.SAME:
            continue
        if stop - start > 1 and tries < _MOST_TRIES:
            runs += [(start, (start + stop) // 2), ((start + stop) // 2, stop)]
        else:
            kept += range(start, stop)
    return sorted(kept)


def _round(reducer: Reducer, name: str, places: list[int]) -> None:
    for place in places:
        current = reducer.best.values[name]
        value = float(current.flatten()[place])
        near = [float(f"{value:.{digits}g}") for digits in (1, 2, 3)]
        for simpler in dict.fromkeys([0.0, -1.0, *near]):
            values = current.flatten().clone()
            values[place].copy_(torch.tensor(simpler, dtype=torch.float64))
            if same_bits(values, current.flatten()):
                break
            if reducer.attempt_values({name: values.view(current.shape)}) is Answer.SAME:
                break


def _need(name: str, kept: Tensor) -> str:
    if traits := value_traits(kept):
        return f"only with {' and '.join(traits)} in {name}"
    shown = ", ".join(map(str, numbers(kept[:4])))
    return f"only with some values in {name}, such as {shown}" if len(kept) <= 4 else f"only with some values in {name}"
