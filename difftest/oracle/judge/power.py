"""Whether a case could have shown a fault at all."""

import torch
from torch import Tensor

from difftest.inputs.tensors import chunks
from difftest.oracle.expected import Distribution, Expected, Reference
from difftest.oracle.judge.elements import passes
from difftest.oracle.rules.positions import sample_problem


def _passes(got: Tensor, expected: Expected) -> bool:
    if isinstance(expected.rule, Distribution):
        return sample_problem(expected.rule, got, expected) is None
    return passes(got, expected)


def _shifted_passes(expected: Expected) -> bool:
    for index in chunks(expected.value.shape):
        value = expected.value[index]
        part = Expected(value, None if expected.bound is None else expected.bound[index], expected.dtype)
        if not passes(value.flatten().roll(1).view(value.shape).to(expected.dtype), part):
            return False
    return True


def weaknesses(reference: Reference) -> set[str]:
    """Which of a `zeroed` and a `shifted` result would have passed."""
    everything = [*reference.outputs, *reference.written.values()]
    found = set()
    if all(_passes(torch.zeros((), dtype=e.dtype, device=e.value.device).expand(e.value.shape), e) for e in everything):
        found.add("zeroed")
    # Shifting means nothing for one element, and leaves a random sample as good as it was.
    movable = [e for e in everything if e.value.numel() > 1 and not isinstance(e.rule, Distribution)]
    if movable and all(map(_shifted_passes, movable)):
        found.add("shifted")
    return found
