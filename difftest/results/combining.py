"""From the outcomes of a profile's draws to its one result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from difftest.results.fired import united
from difftest.results.outcomes import Outcome
from difftest.results.verdicts import INTERNAL, JUDGED, PASSED, STAND_IN, VERDICTS
from difftest.settings import EAGER


def is_lasting(outcome: Outcome) -> bool:
    """Whether nothing suggests that another run would give something else."""
    is_lost = outcome.verdict in ("crash", "timeout") or outcome.kind == INTERNAL
    return not (is_lost or outcome.flaky or outcome.transient)


def _rank(outcome: Outcome) -> tuple[int, bool]:
    """A fault of difftest's own must not hide behind a milder verdict of another draw, nor values behind strides."""
    is_slight = outcome.kind in ("strides", "sign of zero")
    return VERDICTS.index("error" if outcome.kind == INTERNAL else outcome.verdict), not is_slight


def _largest(figures: Sequence[float | None]) -> float | None:
    return max((figure for figure in figures if figure is not None), default=None)


def worst_of(outcomes: Sequence[Outcome]) -> Outcome:
    """The first of the worst outcomes, with the largest figures of them all."""
    worst = max(outcomes, key=_rank)
    return replace(
        worst,
        ran_as=worst.ran_as or next((o.ran_as for o in reversed(outcomes) if o.ran_as), None),
        fired=united(o.fired for o in outcomes),
        max_abs=_largest([o.max_abs for o in outcomes]),
        max_rel=_largest([o.max_rel for o in outcomes]),
        max_ulp=_largest([o.max_ulp for o in outcomes]),
        ref_max_ulp=_largest([o.ref_max_ulp for o in outcomes]),
        constrained=min((o.constrained for o in outcomes if o.constrained is not None), default=None),
    )


def _is_blunt(outcome: Outcome) -> bool:
    """Whether it is inconclusive though no difference was seen."""
    return outcome.verdict == "inconclusive" and outcome.kind != STAND_IN


def _as_passed(outcome: Outcome) -> Outcome:
    if (own := outcome.imprecision) is None:
        return replace(outcome, verdict="match", reason=None, subject=None, draw=None, call=None)
    found = replace(outcome, verdict="imprecise", reason=own.reason, kind=own.kind, subject=own.subject)
    return replace(found, worst=own.worst, spread=own.spread)


def combined(outcomes: Sequence[Outcome]) -> Outcome:
    """The worst of a profile's draws, with a reason that names the draw. A pass outweighs an inconclusive one."""
    has_passed = any(outcome.verdict in PASSED for outcome in outcomes)
    worst = worst_of([_as_passed(o) if has_passed and _is_blunt(o) else o for o in outcomes])
    worst.constrained = _largest([o.constrained for o in outcomes]) if worst.verdict in JUDGED else None
    worst.draw = None if worst.draw == "ordinary" else worst.draw
    if worst.draw:
        worst.reason = f"with {worst.draw}, {worst.reason}"
    if worst.flaky:
        worst.reason = f"{worst.reason}; flaky: it did not happen again when rerun"
    return worst


def may_have_corrupted(outcome: Outcome) -> bool:
    """Whether the process may have had a stray write, which would crash a later case.

    So it is after the rerun of a crash, and after generated code that is wrong on ordinary values.
    """
    return outcome.verdict == "crash" or (
        outcome.verdict == "mismatch"
        and outcome.draw in (None, "ordinary")
        and outcome.worst is not None
        and outcome.executed_as == "generated"
    )


def weakness(eager: Sequence[Outcome]) -> str | None:
    """What would have passed on every draw."""
    found = [outcome.weaknesses for outcome in eager if outcome.verdict in JUDGED]
    kinds = sorted(frozenset.intersection(*found)) if found else []
    return f"a {' or '.join(kinds)} output would have passed" if kinds else None


def note_agreement(outcomes: Mapping[str, Outcome], families: Mapping[str, str]) -> None:
    """The reference is eager's own kernel. If independent compilers agree against it, and none with it, suspect it."""
    verdicts = {label: outcome.verdict for label, outcome in outcomes.items()}
    eager_is_wrong = verdicts.pop(EAGER, None) == "mismatch"
    right = [label for label, verdict in verdicts.items() if verdict in PASSED]
    if eager_is_wrong and right:
        _remark(outcomes[EAGER], f"eager is the wrong one: the reference agrees with {' and '.join(right)}")
    if eager_is_wrong or right:
        return
    groups: dict[str, list[str]] = {}
    for label, outcome in outcomes.items():
        if outcome.verdict == "mismatch" and outcome.worst:
            groups.setdefault(str((outcome.call, outcome.worst)), []).append(label)
    for labels in groups.values():
        if len({families[label] for label in labels}) > 1:
            for label in labels:
                others = " and ".join(other for other in labels if families[other] != families[label])
                outcomes[label].suspect = EAGER
                _remark(outcomes[label], f"eager is suspected: the same value comes from {others}")


def _remark(outcome: Outcome, remark: str) -> None:
    outcome.reason = f"{outcome.reason}; {remark}"
