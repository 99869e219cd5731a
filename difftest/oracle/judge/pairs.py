"""Lining a backend's tensors up with what is expected of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from difftest.oracle.expected import Expected, Observation, Positions, Reference, Statistics, Unordered
from difftest.oracle.judge import structure
from difftest.oracle.rules.positions import accept_ties
from difftest.results.records import Subject


@dataclass
class Pair:
    """A tensor from the backend, lined up with what is expected of it."""

    subject: Subject
    label: str
    got: Tensor
    expected: Expected
    eager: Tensor | None


def pairs(seen: Observation, reference: Reference, eager: Observation | None = None) -> Iterator[Pair]:
    for n, (got, expected) in enumerate(zip(seen.outputs, reference.outputs, strict=True)):
        subject = reference.subject(n)
        yield _lined_up(Pair(subject, reference.label(subject), got, expected, eager.outputs[n] if eager else None))
    for n, expected in reference.written.items():
        got, before = seen.inputs[n], reference.inputs[n]
        theirs = structure.as_declared(eager.inputs[n], before) if eager else None
        subject = Subject(role="input", position=n)
        yield _lined_up(Pair(subject, reference.label(subject), structure.as_declared(got, before), expected, theirs))


def _lined_up(pair: Pair) -> Pair:
    expected, device = pair.expected, pair.got.device
    if isinstance(rule := expected.rule, Positions):
        got = pair.got.to(rule.source.device)
        # Where eager and the backend choose different ties, they do not diverge.
        eager = None if pair.eager is None else accept_ties(rule, got, pair.eager.to(got.device))
        return replace(
            pair, expected=replace(expected, value=accept_ties(rule, got, expected.value).to(device)), eager=eager
        )
    if isinstance(rule, Statistics):
        return replace(pair, got=pair.got.to(expected.dtype))
    if isinstance(rule, Unordered):
        value, order = expected.value.sort(rule.dim)
        bound = None if expected.bound is None else expected.bound.gather(rule.dim, order)
        eager = None if pair.eager is None else pair.eager.sort(rule.dim).values
        return replace(
            pair, got=pair.got.sort(rule.dim).values, expected=replace(expected, value=value, bound=bound), eager=eager
        )
    return pair
