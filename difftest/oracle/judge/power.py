"""Whether a case could have shown a fault at all."""

from dataclasses import replace

import torch
from torch import Tensor

from difftest.aten import traits
from difftest.inputs.domains import is_inexact
from difftest.inputs.tensors import chunks
from difftest.oracle.expected import Distribution, Expected, Positions, Power, Reference
from difftest.oracle.judge.elements import passes
from difftest.oracle.ledger import OPEN
from difftest.oracle.rules.answers import Answers
from difftest.oracle.rules.positions import sample_problem
from difftest.oracle.sizes import SAMPLE, sample, typical
from difftest.results.outcomes import Outcome
from difftest.results.records import Subject
from difftest.results.verdicts import PASSED

# An error is gross if it is this part of the element, or of its tensor's typical element.
GROSS = 1 / 4
# A tensor is checked if this share of its elements are constrained.
_ENOUGH = 1 / 2
# Values this far below their inputs, and below their allowance, are what f64 leaves of terms that cancel.
_BELOW_INPUTS, _BELOW_ALLOWANCE = 2.0**-36, 2.0**-20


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
    everything = reference.tensors
    found = set()
    if all(_passes(torch.zeros((), dtype=e.dtype, device=e.value.device).expand(e.value.shape), e) for e in everything):
        found.add("zeroed")
    # Shifting means nothing for one element, and leaves a random sample as good as it was.
    movable = [e for e in everything if e.value.numel() > 1 and not isinstance(e.rule, Distribution)]
    if movable and all(map(_shifted_passes, movable)):
        found.add("shifted")
    return found


def qualified(outcome: Outcome, reference: Reference) -> Outcome:
    """The outcome with its share of constrained elements. A pass that a gross fault would get too is inconclusive."""
    found = power(reference)
    if outcome.verdict not in PASSED or found.loosest is None:
        return replace(outcome, constrained=found.constrained)
    reason = (
        f"{reference.label(found.loosest)} could be grossly wrong and still pass: "
        f"{found.its_share:.0%} of its elements are constrained"
    )
    imprecision = outcome if outcome.verdict == "imprecise" else None
    reason += f"; also imprecise: {outcome.reason}" if imprecision else ""
    figures = replace(outcome, kind=None, worst=None, spread=None, constrained=found.constrained)
    return replace(figures, verdict="inconclusive", reason=reason, subject=found.loosest, imprecision=imprecision)


def power(reference: Reference) -> Power:
    if reference.power is None:
        subjects = [reference.subject(n) for n in range(len(reference.outputs))]
        subjects += [Subject(role="input", position=n) for n in reference.written]
        found = [_constrained(expected, reference) for expected in reference.tensors]
        counts = [expected.value.numel() for expected in reference.tensors]
        held = sum(count * share for count, (share, _) in zip(counts, found, strict=True))
        whole = round(held / sum(counts), 4) if sum(counts) else 1.0
        loose = [(share, n) for n, (share, is_checked) in enumerate(found) if not is_checked]
        reference.power = Power(whole, subjects[min(loose)[1]], min(loose)[0]) if loose else Power(whole)
    return reference.power


def _constrained(expected: Expected, reference: Reference) -> tuple[float, bool]:
    """The share of the tensor's elements at which a gross error would show, and whether that is enough."""
    value, bound, rule = expected.value, expected.bound, expected.rule
    if isinstance(rule, Distribution):
        zeros = torch.zeros((), dtype=expected.dtype, device=value.device).expand(value.shape)
        return 0.0, not value.any() or not _passes(zeros, expected)
    if isinstance(rule, Positions):
        value, bound = rule.source, rule.bound
    if isinstance(expected, Answers) and not (bound is None or expected.escapes is None or expected.radius is None):
        # An element that may overflow is otherwise held to its radius.
        bound = torch.where((expected.escapes != 0) & (bound == OPEN), expected.radius, bound)
    if bound is None or not value.numel():
        return 1.0, True
    some, limits = sample(value, bound)
    held, is_checked = _held(some, limits, expected.dtype, reference)
    if is_checked and value.numel() > SAMPLE and 64 * int((some != 0).sum()) < SAMPLE and value.any():
        # The sample has too few of the elements that matter.
        places = value != 0
        is_checked = _held(*sample(value[places], bound.expand(value.shape)[places]), expected.dtype, reference)[1]
    return int(held.count_nonzero()) / len(held), is_checked


def _held(value: Tensor, bound: Tensor, dtype: torch.dtype, reference: Reference) -> tuple[Tensor, bool]:
    size, bound = (value if is_inexact(value.dtype) else value.double()).abs().double(), bound.double()
    scale = typical(size)
    # A value that is not finite is constrained unless it is open.
    held = bound < size.nan_to_num(OPEN, OPEN).clamp_(min=scale).mul_(GROSS)
    if held.all():
        return held, True
    held |= bound == 0
    counts = torch.ones_like(held)
    if any(call.op in traits.UNINITIALISED for call in reference.program.calls):
        counts = (bound < OPEN) | (size != 0)  # the reference has zeros for new memory, which has no wrong contents
    telling = size != 0
    if is_inexact(dtype) and (rest := _rightly_zero(size, bound, dtype, reference)) is not None:
        held, telling = held | rest, torch.zeros_like(telling)
    is_enough = all(int((held & among).sum()) >= _ENOUGH * int(among.sum()) for among in (counts, telling))
    return held, is_enough and (not telling.any() or bool((held & telling & ~(size <= bound)).any()))


def _rightly_zero(size: Tensor, bound: Tensor, dtype: torch.dtype, reference: Reference) -> Tensor | None:
    """If the tensor is zero but for rounding, as the gradient of a bias before a norm is, its constrained elements.

    With no size of its own, it is held to that of the inputs.
    """
    largest, limits = float(size.max()), torch.finfo(dtype)
    floats = [sample(tensor, tensor)[0] for tensor in reference.inputs if is_inexact(tensor.dtype)]
    scale = max((typical(each.abs().double()) for each in floats), default=0.0) or 1.0
    cancels = limits.bits == 64 or largest <= _BELOW_ALLOWANCE * typical(bound)
    is_zero = not largest or largest < limits.tiny * limits.eps or (cancels and largest <= _BELOW_INPUTS * scale)
    return bound < GROSS * scale if is_zero else None
