"""Candidates for a replacement, which has a function to search for."""

import inspect
import random
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import pattern_matcher
from torch._inductor.pattern_matcher import PatternEntry, fwd_only, joint_fwd_bwd

from .arguments import SIZE, Chooser
from .candidates import Candidate, Faker

_NUMBER = 3.0


def traced(entry: PatternEntry, choices: random.Random, attempt: int, is_frozen: bool) -> Candidate | None:
    """Inductor keeps the example inputs of only some patterns. Those of the others are drawn."""
    known = inspect.getclosurevars(entry.extra_check).nonlocals
    if (search := known.get("search_fn")) is None:
        return None
    numbers: Mapping[str, Any] = known.get("scalar_workaround") or {}
    names = [name for name in known["argnames_static"] if name not in numbers]
    trains = known["trace_fn"] is joint_fwd_bwd
    kept = (inputs for _, inputs, _, _, each in pattern_matcher._known_precompiled_patterns if each is entry.pattern)
    if (examples := next(kept, None)) is not None:
        values = [_like(each, is_square=attempt == 0) for each in examples]
        wanted = [getattr(each, "requires_grad", False) for each in examples]
    else:
        values = _drawn(len(names), Chooser(choices, attempt))
        wanted = [value.is_floating_point() for value in values]
        numbers = {name: 2 if type(n) is int and choices.random() < 0.5 else n for name, n in numbers.items()}
    given = {**dict(zip(names, values, strict=False)), **numbers}
    tensors = [name for name in names if isinstance(given.get(name), Tensor)]

    def function(*inputs: Tensor) -> Any:
        arguments = given | dict(zip(tensors, inputs, strict=True))
        return search(*(arguments[name] for name in known["argnames_static"]))

    def graph(fake: Faker) -> fx.Graph:
        fakes = list(map(fake, inputs))
        with fakes[0].fake_mode:  # type: ignore[attr-defined]
            return fwd_only(function, fakes).graph

    inputs = [given[name] for name in tensors]
    try:
        function(*inputs)
    except Exception:  # it may be the user's, and raise anything
        return None
    return Candidate(
        function,
        inputs,
        graph if examples is None and not trains else None,
        constants=range(1, len(inputs)) if is_frozen else (),
        gradients=[n for n, name in enumerate(tensors) if trains and wanted[names.index(name)]],
    )


def _like(example: Any, is_square: bool) -> Any:
    """In Inductor's examples, a tensor without dimensions stands for a number."""
    if not isinstance(example, Tensor):
        return example
    if example.dim() == 0:
        return _NUMBER
    if is_square and example.is_contiguous():
        return torch.ones([1 if size == 1 else SIZE for size in example.shape], dtype=example.dtype)
    return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype).fill_(1)


def _drawn(count: int, chooser: Chooser) -> list[Tensor]:
    first = chooser.tensor(None)
    return [first, *(chooser.tensor(first) for _ in range(count - 1))][:count]
