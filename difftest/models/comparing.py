"""The first check: all that a caller can see, end to end."""

import cmath
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from difftest.aten import SHORT_NAMES
from difftest.backend.models import CompiledModel
from difftest.models.calling import Item, Seen
from difftest.models.expecting import Expectation
from difftest.models.judging import Judgement
from difftest.oracle.arithmetic import all_finite
from difftest.oracle.expected import Expected
from difftest.oracle.judge.elements import divergence
from difftest.results.outcomes import Outcome
from difftest.results.records import Subject
from difftest.results.verdicts import PASSED, Structure


@dataclass(frozen=True)
class Compared:
    outcome: Outcome
    item: Item | None = None
    """What the outcome is about."""
    only_loose: bool = False
    """It is inconclusive through depth or random numbers, and nothing looks wrong."""


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return "missing" if value is ... else repr(value)[:80]
    return f"{SHORT_NAMES.get(value.dtype, value.dtype)}{list(value.shape)}"


def _is_equal(got: Any, wanted: Any, is_rounded: bool) -> bool:
    if type(got) is type(wanted) and isinstance(wanted, float | complex):
        # Python has done arithmetic on a tensor's value, whose rounding the oracle cannot follow.
        return cmath.isclose(got, wanted, rel_tol=1 / 4 if is_rounded else 2**-40) or (got != got and wanted != wanted)
    return type(got) is type(wanted) and got == wanted


def _problems(
    seen: Seen, expected: Expectation, compiled: CompiledModel
) -> Iterator[tuple[Item, Structure | None, str]]:
    eager, state = expected.seen, compiled.state() if compiled.state else {}
    ours, theirs = eager.values | eager.tensors, seen.values | seen.tensors
    for item in sorted(ours | theirs, key=lambda item: item.call):
        if item.role == "state" and item.path not in state:
            continue
        got, wanted = (
            theirs.get(item, None if item.is_gradient else ...),
            ours.get(item, None if item.is_gradient else ...),
        )
        kind: Structure | None = "shape"
        if isinstance(got, Tensor) and isinstance(wanted, Tensor):
            if (got.shape, got.dtype) == (wanted.shape, wanted.dtype):
                continue
            kind = "dtype" if got.shape == wanted.shape else "shape"
        elif item.is_gradient and got is not wanted:
            kind = "absent gradient"
        elif not isinstance(got, Tensor) and not isinstance(wanted, Tensor):
            if _is_equal(got, wanted, expected.recording.leaks):
                continue
            kind = None
        yield item, kind, f"is {_describe(got)}; in eager it is {_describe(wanted)}"
    for item in seen.changed:
        yield item, "mutation", "was changed, although eager does not write to it"
    for item in seen.overwritten:
        if item not in eager.overwritten and (compiled.keeps_aliasing or not eager.owners.get(item)):
            yield item, "aliasing", "was overwritten by a later call; in eager it is not"


def _alias_problems(seen: Seen, eager: Seen) -> Iterator[tuple[Item, Structure | None, str]]:
    for item, owner in eager.owners.items():
        if (theirs := seen.owners.get(item, owner)) != owner:
            actual, right = (f"shares storage with {o.label}" if o else "has its own storage" for o in (theirs, owner))
            yield item, "aliasing", f"{actual}; in eager it {right}"


def _structural(item: Item, kind: Structure | None, text: str) -> Compared:
    return Compared(Outcome("mismatch", f"{item.label} {text}", kind, subject=_subject(item, 0)), item)


def _subject(item: Item, position: int) -> Subject:
    role = "gradient" if item.is_gradient else "output" if item.role == "output" else "input"
    return Subject(role=role, position=position)  # type: ignore[typeddict-item]


def compare(seen: Seen, expected: Expectation, compiled: CompiledModel, patient: bool = True) -> Compared:
    """Unless it is `patient`, it spends no long analysis on a result that is not plainly right."""
    recording = expected.recording
    for item, value in list(seen.values.items()):
        if isinstance(value, float) and item in expected.seen.tensors and not expected.seen.tensors[item].dim():
            seen.tensors[item] = torch.tensor(seen.values.pop(item), dtype=expected.seen.tensors[item].dtype)
    if problem := next(_problems(seen, expected, compiled), None):
        return _structural(*problem)
    if not expected.items and not expected.seen.values:
        return Compared(Outcome("inconclusive", "it returns nothing that can be compared", constrained=0.0))
    # A backend that has drawn the same random numbers as eager is held to them.
    unknown = frozenset() if seen.generator == expected.seen.generator else recording.random
    positions = [n for n, item in enumerate(expected.items) if item in seen.tensors and n not in unknown]
    items, part = [expected.items[n] for n in positions], recording.with_outputs(positions)
    got = [seen.tensors[item] for item in items]
    gradients = sum(item.is_gradient for item in items)
    outcome = Judgement(part, got, [item.label for item in items], gradients).outcome(thorough=True, patient=patient)
    pairs = zip(got, part.outputs, strict=True)
    figures = [divergence(y, e, Expected(e, None, e.dtype), finite=outcome.verdict != "mismatch") for y, e in pairs]
    if figures:
        outcome.max_abs, outcome.max_rel, outcome.max_ulp = map(max, zip(*figures, strict=True))
    about = None if outcome.subject is None else items[outcome.subject["position"]]
    if about is not None and outcome.subject is not None:
        outcome.subject = _subject(about, outcome.subject["position"])
    if outcome.verdict == "mismatch":
        return Compared(outcome, about)
    if compiled.keeps_aliasing and (problem := next(_alias_problems(seen, expected.seen), None)):
        return _structural(*problem)
    random = [item for n, item in enumerate(expected.items) if n in unknown and item in seen.tensors]
    if random and outcome.verdict in PASSED:
        reason = f"{random[0].label} depends on random numbers, and the backend draws its own"
        about, outcome = random[0], replace(outcome, verdict="inconclusive", reason=reason, kind=None, constrained=0.0)
    # Whatever the numbers are, a NaN that eager lacks is no matter of looseness.
    is_finite = all(
        all_finite(seen.tensors[item]) or not all_finite(expected.seen.tensors[item]) for item in items + random
    )
    return Compared(outcome, about, outcome.verdict == "inconclusive" and is_finite)
