"""The verdict on what a backend gave for a recording's outputs, by the cheapest test that decides.

A model is too large for the oracle to analyse all of it, and needs that only where a result is not plainly right.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from difftest.aten.dtypes import equal, workable
from difftest.backend.failures import poisons_device, summary
from difftest.inputs.domains import is_inexact
from difftest.models.closeness import Spread, distance, relative_error, scale_of
from difftest.models.exact import device_of, exact, replay
from difftest.models.recording import Recording
from difftest.oracle.arithmetic import all_finite
from difftest.oracle.exemptions import SIGNED_ZERO
from difftest.oracle.expected import Observation
from difftest.oracle.judge import judge, qualified
from difftest.oracle.judge.elements import same_bits
from difftest.oracle.reference import reference
from difftest.results.outcomes import Outcome
from difftest.results.records import Subject

# The elements of all of a program's values: the oracle is quick up to the first, and fits in memory up to the second.
# A long program has its allowance measured, which takes four times the memory.
_QUICK, _AFFORDABLE, _SHORT = 2**21, 2**27, 200
# By whether a program has 16-bit values: eager's error counts as rounding up to here, and an error is gross from here.
_ROUNDING, _GROSS = {False: 2**-10, True: 2**-6}, {False: 1 / 32, True: 1 / 4}
_TIMES_EAGER = 16
# A tensor this far below the largest of the others is zero but for rounding.
_CANCELLED = 2.0**-30
# So is one under this part of its inputs, where the oracle finds nothing but rounding to make it loose.
_LEFT_OVER = 2.0**-6


def is_quick(recording: Recording) -> bool:
    return recording.elements <= _QUICK and is_short(recording)


def is_short(recording: Recording) -> bool:
    return len(recording.program.calls) <= _SHORT


def in_f64(recording: Recording) -> list[Tensor] | str:
    """The outputs, or why there are none."""
    if recording.flaw or recording.leaks:
        return recording.flaw or "some of its arithmetic may be Python's or NumPy's"
    try:
        found = exact(recording)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        if poisons_device(error):
            raise
        return f"it cannot run in f64: {summary(error)}"
    is_alike = [each.shape for each in found] == [each.shape for each in recording.outputs]
    return found if is_alike else "a shape depends on rounding"


def _analysed(recording: Recording, got: Sequence[Tensor], labels: Sequence[str], gradients: int) -> Outcome | None:
    """The oracle's verdict, as for any program. Its subject's position is among all of the outputs."""
    if recording.flaw or recording.leaks or recording.elements * (1 if is_short(recording) else 4) > _AFFORDABLE:
        return None
    eager, device = recording.outputs, device_of(recording)
    try:
        found = reference(recording.program, recording.inputs, device, [each.dtype for each in eager])
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        if poisons_device(error):
            raise
        return None
    if [each.value.shape for each in found.outputs] != [each.shape for each in eager]:
        return None
    found = replace(found, gradients=tuple(range(gradients)), labels=tuple(labels))
    theirs = None if got is eager else Observation(eager, [])
    outcome = qualified(judge(Observation(list(got), []), found, theirs), found)
    outcome.exemptions = sorted(found.exemptions) or None
    if outcome.subject is not None:
        outcome.subject = Subject(role="output", position=found.position(outcome.subject))
    is_faithful = outcome.verdict != "mismatch" or all(map(same_bits, replay(recording), eager))
    return outcome if is_faithful or (theirs and judge(theirs, found).verdict == "match") else None


def _only_rounds(outcome: Outcome) -> bool:
    return set(outcome.exemptions or ()) <= {SIGNED_ZERO.id}


class Judgement:
    """`got` has the shapes and dtypes of the recording's outputs, of which the last `gradients` are gradients."""

    def __init__(self, recording: Recording, got: Sequence[Tensor], labels: Sequence[str], gradients: int = 0) -> None:
        self._recording, self._got, self._labels = recording, got, labels
        self._first_gradient = len(got) - gradients
        self._left = list(range(len(got)))
        self.error = 0.0
        """The largest among the tensors that were plainly right, in epsilons."""
        self.wide: list[Tensor] | str | None = None
        """What `in_f64` gave, if it was needed."""
        self.left_error: float | None = None
        """That of the others, relative to their norm."""

    def _settle(self, distances: Sequence[float | None]) -> bool:
        self.error = max([self.error, *(each for each in distances if each is not None)])
        self._left = [n for n, each in zip(self._left, distances, strict=True) if each is None]
        return not self._left

    def _by_oracle(self) -> Outcome | None:
        left, part = self._left, self._recording.with_outputs(self._left)
        got = part.outputs if self._got is self._recording.outputs else [self._got[n] for n in left]
        found = _analysed(part, got, [self._labels[n] for n in left], sum(n >= self._first_gradient for n in left))
        if found is not None and found.subject is not None:
            found.subject = Subject(role="output", position=left[found.subject["position"]])
        return found

    def outcome(
        self, thorough: bool = False, patient: bool = True, known: tuple[float, Outcome] | None = None
    ) -> Outcome:
        """A `thorough` one is of a whole model, which the oracle sees, if it is small, even where it agrees with eager.

        Unless it is `patient`, the oracle sees a large program only if that seems grossly wrong.
        `known` is a `left_error` that the oracle found imprecise. Up to twice that, it is not asked again.
        """
        recording, got, eager = self._recording, self._got, self._recording.outputs
        is_eager, is_small = got is eager, is_quick(recording)
        first = self._by_oracle() if thorough and is_small and got else None
        if first is not None and first.verdict != "inconclusive":
            return first
        if not is_eager and self._settle([_apart(got[n], eager[n]) for n in self._left]):
            return Outcome("match", constrained=1.0)
        if first is not None:
            return first
        wide = self.wide = in_f64(recording)
        if not isinstance(wide, str) and self._settle([self._from_f64(wide, n, is_small) for n in self._left]):
            return Outcome("match", constrained=1.0)
        if not isinstance(wide, str):
            error = max(relative_error(got[n], wide[n]) for n in self._left)
            if known is not None and error <= 2 * known[0] < _ROUNDING[recording.is_narrow]:
                return known[1]
            self.left_error = error
        gross = self._if_gross(wide)
        asks = not isinstance(wide, str) and (patient or is_small or gross.verdict == "mismatch")
        found = self._by_oracle() if asks else None
        if found is None or thorough or found.verdict != "inconclusive" or not _only_rounds(found):
            return found or gross
        has_cancelled = all(self._has_cancelled(wide, n) for n in self._left)
        return (found.imprecision or Outcome("match", constrained=1.0)) if has_cancelled else found

    def _has_cancelled(self, wide: list[Tensor] | str, n: int) -> bool:
        """Whether a result is only what rounding left of its terms, as the gradient of a bias before a norm is."""
        if isinstance(wide, str) or not is_inexact(wide[n].dtype):
            return False
        limit = _LEFT_OVER * max(map(scale_of, self._recording.inputs), default=0.0)
        return all(bool(each.to(workable(each.dtype)).abs().max() <= limit) for each in (self._got[n], wide[n]))

    def _from_f64(self, wide: list[Tensor], n: int, is_small: bool) -> float | None:
        got, eager, dtype = self._got[n], self._recording.outputs[n], self._got[n].dtype
        other = None if self._got is self._recording.outputs else eager
        found = distance(got, wide[n], dtype, other=other)
        if found is not None or is_small or not is_inexact(dtype):
            return found
        largest, own = max(map(scale_of, wide)), scale_of(wide[n])
        if own < _CANCELLED * largest and own <= _LEFT_OVER * scale_of(eager):
            return distance(got, wide[n], dtype, least=largest)
        if other is None or not relative_error(eager, wide[n]) <= _ROUNDING[self._recording.is_narrow]:
            return None
        return distance(got, wide[n], dtype, other=other, spread=Spread.between(eager, wide[n]))

    def _if_gross(self, wide: list[Tensor] | str) -> Outcome:
        recording = self._recording
        floats = (t.to(workable(t.dtype)) for t in recording.inputs if t.is_floating_point())
        # Many answers are right after a NaN, and in 16 bits eager alone is no reference.
        can_tell = not any(t.isnan().any() or t.isposinf().any() for t in floats)
        can_tell &= not (isinstance(wide, str) and recording.is_narrow)
        for n in self._left if can_tell else ():
            got, eager = self._got[n], recording.outputs[n]
            wanted = eager if isinstance(wide, str) else wide[n]
            if is_inexact(got.dtype) and all_finite(eager) and scale_of(wanted) > _CANCELLED * scale_of(eager):
                error = relative_error(got, wanted)
                # One flipped ReLU can move a gradient by several percent.
                if error > max(
                    _GROSS[recording.is_narrow or n >= self._first_gradient],
                    _TIMES_EAGER * relative_error(eager, wanted),
                ):
                    size = "has a NaN or an infinity" if error == math.inf else f"is off by {error:.1%} of its norm"
                    reason = f"{self._labels[n]} {size}, against {'eager' if wanted is eager else 'f64'}"
                    return Outcome("mismatch", reason, subject=Subject(role="output", position=n))
        why = wide if isinstance(wide, str) else "it is too large to analyse"
        reason = f"{self._labels[self._left[0]]} is neither plainly right nor grossly wrong, and {why}"
        return Outcome("inconclusive", reason, subject=Subject(role="output", position=self._left[0]), constrained=0.0)


def _apart(got: Tensor, eager: Tensor) -> float | None:
    return 0.0 if equal(got, eager.to(got.device)) else distance(got, eager, got.dtype)
