"""A mismatch as one plain comparison, which a script can repeat without the oracle."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from difftest.inputs.tensors import storage_of
from difftest.oracle.arithmetic import Arithmetic
from difftest.oracle.expected import Distribution, Expected, Observation, Reference, Statistics, Unordered
from difftest.oracle.judge import structure
from difftest.oracle.judge.elements import Block, block_of
from difftest.oracle.judge.pairs import pairs
from difftest.oracle.reference import again
from difftest.oracle.rules.positions import sample_problem

_WHOLE, _PLACES = 64, 8
Subject = tuple[Literal["inputs", "outputs"], int]


@dataclass(frozen=True)
class Evidence:
    subject: Subject
    aspect: Literal[
        "values", "zeros", "storage", "moments", "count", "shape", "dtype", "strides", "aliasing", "absence"
    ]
    expected: Any
    """For values, storage and moments, a flat list of numbers."""
    tolerance: float | list[float] = 0
    places: list[int] | None = None
    """The row-major positions to compare, if not all."""
    other: Subject | None = None
    """The tensor whose storage the subject shares, or must not."""
    sort_dim: int | None = None


def evidence(seen: Observation, reference: Reference, layout: Observation | None) -> Evidence | None:
    """`layout` is eager's run, for a backend that promises its strides and aliasing. None if nothing is wrong."""
    slots = sorted({*reference.gradients, *reference.absent})
    for n in sorted(seen.absent ^ reference.absent):
        return Evidence(("outputs", reference.forward + slots.index(n)), "absence", n in reference.absent)
    found = next(_all(seen, reference, layout), None)
    if found is None or found.subject[0] == "inputs":
        return found
    if found.aspect == "count":
        return replace(found, expected=reference.forward + len(slots))
    # A script's results also have the gradients that are None.
    subject = reference.subject(found.subject[1])
    is_gradient = subject["role"] == "gradient"
    return (
        replace(found, subject=("outputs", reference.forward + slots.index(subject["position"])))
        if is_gradient
        else found
    )


def _all(seen: Observation, reference: Reference, layout: Observation | None) -> Iterator[Evidence]:
    if len(seen.outputs) != len(reference.outputs):
        yield Evidence(("outputs", 0), "count", len(reference.outputs))
    for n, (got, expected) in enumerate(zip(seen.outputs, reference.outputs, strict=True)):
        if got.shape != expected.value.shape:
            yield Evidence(("outputs", n), "shape", list(expected.value.shape))
        if got.dtype != expected.dtype and not (isinstance(expected.rule, Statistics) and got.dtype == torch.float32):
            yield Evidence(("outputs", n), "dtype", str(expected.dtype).removeprefix("torch."))
    for problem in structure.input_problems(seen, reference, layout):
        assert problem.subject is not None
        n = problem.subject["position"]
        got, wanted = seen.inputs[n], (layout or reference).inputs[n]
        if got.shape != wanted.shape:
            yield Evidence(("inputs", n), "shape", list(wanted.shape))
        if structure.placing_strides(got) != structure.placing_strides(wanted):
            yield Evidence(("inputs", n), "strides", structure.placing_strides(wanted))
    device = next((tensor.device for tensor in (*seen.outputs, *seen.inputs)), "cpu")
    # The loosest arithmetic that still shows the fault, so that a fix passes whatever precision it works in.
    for arithmetic in (Arithmetic.NARROW, Arithmetic.CARELESS):
        yield from _values(seen, again(reference, device, arithmetic))
    yield from _memory(seen, reference)
    if layout is not None:
        yield from _layouts(structure.forward_only(seen, reference), structure.forward_only(layout, reference))
    yield from _values(seen, reference)


def _values(seen: Observation, reference: Reference) -> Iterator[Evidence]:
    subjects: list[Subject] = [("outputs", n) for n in range(len(seen.outputs))]
    subjects += [("inputs", n) for n in reference.written]
    for subject, pair in zip(subjects, pairs(seen, reference), strict=True):
        got, expected, rule = pair.got.cpu(), pair.expected, pair.expected.rule
        if isinstance(rule, Distribution) and sample_problem(rule, got.to(expected.value.device), expected):
            sample = expected.value.real.double()
            moments = [float(sample.mean()), float(sample.std(correction=0))]
            yield Evidence(subject, "moments", moments, _rounded_up(8 * moments[1] / math.sqrt(sample.numel())))
        elif found := _compared(subject, got, expected):
            yield replace(found, sort_dim=rule.dim if isinstance(rule, Unordered) else None)


def _compared(subject: Subject, got: Tensor, expected: Expected) -> Evidence | None:
    bound = None if expected.bound is None else expected.bound.cpu().expand(got.shape).flatten()
    whole = block_of((), got, expected)
    parts = (whole.got, whole.wanted, whole.error, whole.allowance, torch.as_tensor(whole.spacing))
    block = Block((), *(part.expand(got.shape).flatten() for part in parts))
    if not block.wrong.any():
        return None
    if not (block.wrong & (block.got != block.wanted)).any():
        flipped = block.wrong.nonzero().flatten()[:_PLACES].tolist()
        return Evidence(subject, "zeros", list(map(str, block.wanted[flipped].tolist())), places=flipped)
    # Next to an overflow, or where the result is undefined, the oracle allows what no tolerance can express.
    is_plain = bound is None or bool((bound.isfinite() & (block.wanted.isfinite() | (bound == 0))).all())
    places = None
    if got.numel() > _WHOLE or not is_plain:
        excess = torch.where(block.wrong, block.error / (block.allowance + block.spacing), -1.0)
        places = sorted(excess.topk(min(_PLACES, int(block.wrong.sum()))).indices.tolist())
    at = slice(None) if places is None else places
    wanted = block.wanted[at]
    if expected.dtype.is_floating_point:
        narrow = wanted.to(expected.dtype).to(wanted.dtype)
        wanted = torch.where(narrow.isinf(), narrow, wanted)
    each = [_rounded_up(allowance) for allowance in block.allowance[at].tolist()]
    if not (block.error[at] > torch.tensor(each, dtype=torch.float64)).any():
        each = block.allowance[at].tolist()
    tolerance = max(each) if float(block.error[at].max()) > 4 * max(each) else each
    return Evidence(subject, "values", wanted.tolist(), tolerance, places)


def _rounded_up(value: float) -> float:
    """To one digit."""
    if not 1e-300 < value < 1e300:
        return value
    exponent = math.floor(math.log10(value))
    return float(f"{math.ceil(value / 10.0**exponent)}e{exponent}")


def _memory(seen: Observation, reference: Reference) -> Iterator[Evidence]:
    if not any(structure.memory_problems(seen, reference)):
        return
    for n, (after, before) in enumerate(zip(seen.inputs, reference.inputs, strict=False)):
        then = storage_of(before)
        now = storage_of(after)[: len(then)].to("cpu", copy=True)
        if n in reference.written:
            structure.as_declared(now, before).copy_(before)
        if found := _compared(("inputs", n), now, Expected(then, None, then.dtype)):
            is_whole = n not in reference.written and before.is_contiguous() and before.numel() == len(then)
            places = found.places or (None if is_whole else (now != then).nonzero().flatten().tolist())
            expected = found.expected if places == found.places else then[places].tolist()
            yield replace(found, aspect="values" if is_whole else "storage", expected=expected, places=places)


def _layouts(seen: Observation, eager: Observation) -> Iterator[Evidence]:
    subjects: list[Subject] = [("inputs", n) for n in range(len(seen.inputs))]
    subjects += [("outputs", n) for n in range(len(seen.outputs))]
    owners = (structure.sharing(run, subjects) for run in (seen, eager))
    for n, (theirs, ours) in enumerate(zip(*owners, strict=True)):
        if theirs != ours:
            yield Evidence(("outputs", n), "aliasing", ours is not None, other=ours or theirs)
    tensors = ([*run.inputs, *run.outputs] for run in (seen, eager))
    for subject, got, wanted in zip(subjects, *tensors, strict=True):
        if got.shape != wanted.shape:
            yield Evidence(subject, "shape", list(wanted.shape))
        if structure.placing_strides(got) != structure.placing_strides(wanted):
            yield Evidence(subject, "strides", structure.placing_strides(wanted))
