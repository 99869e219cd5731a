"""Simple values, wherever the failure does not need others."""

import torch
from torch import Tensor

from difftest.oracle.judge.elements import same_bits
from difftest.triage.features import value_traits
from difftest.triage.reducer import Answer, Reducer
from difftest.triage.specimen import numbers

_FEW = 64
_MOST_TRIES = 64


def simplify_values(reducer: Reducer) -> None:
    for name in reducer.best.free:
        start = reducer.best.values[name]
        answers = []
        for simple in _simple(start):
            answers.append(reducer.attempt_values({name: simple}))
            if answers[-1] is Answer.SAME:
                break
        else:
            left = _replace_runs(reducer, name, _simple(start)[0])
            if len(left) <= _FEW and start.is_floating_point():
                _round(reducer, name, left)
            if answers[0] is Answer.RIGHT:
                reducer.note(f"values {name}", _need(name, reducer.best.values[name].flatten()[left]))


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
