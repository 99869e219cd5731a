"""From the outcomes of a profile's draws to the fields of its one result."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from difftest.results import COMPARED, VERDICTS
from difftest.results.outcomes import INTERNAL, Outcome
from difftest.settings import EAGER

_LARGEST = ("max_abs", "max_rel", "max_ulp", "ref_max_ulp")
_FLOORS = 3
# Reasons that tell of the machine's state at the time, or of a process that was lost on the way to another verdict.
_PASSING = re.compile(
    r"too large|out of memory|enough memory|allocat|bad_alloc|MemoryError|RESOURCE_EXHAUSTED|ALLOC_FAILED|No space|"
    r"quota|temporarily|open files|Errno|OSError|ImportError|Permission denied|No such file|killed|signal|"
    r"time.?out|timed out|the process |no answer within|context was lost|started again",
    re.IGNORECASE,
)


def is_lasting(outcome: Outcome) -> bool:
    """Whether nothing suggests that another run would give something else."""
    fields = outcome.fields
    if outcome.verdict in ("crash", "timeout") or fields.get("flaky") or fields.get("kind") == INTERNAL:
        return False
    return outcome.verdict in COMPARED or not _PASSING.search(fields.get("reason") or "")


def against_floor(timed: Mapping[str, float], floor: Mapping[str, float]) -> dict[str, Any]:
    """A case's timing fields, with those that follow from the timing of a trivial op."""
    floors = {"floor_us": floor.get("time_us"), "eager_floor_us": floor.get("eager_time_us")}
    # The slower side decides: a backend that brings real work down to its floor has earned its speedup.
    slower = max(timed["time_us"], timed.get("eager_time_us", 0))
    return {**timed, **floors, "overhead_only": slower < _FLOORS * max(time or 0 for time in floors.values())}


def _rank(outcome: Outcome) -> int:
    """A fault of difftest's own must not hide behind a milder verdict of another draw."""
    return VERDICTS.index("error" if outcome.fields.get("kind") == INTERNAL else outcome.verdict)


def combined(outcomes: Sequence[Outcome]) -> Outcome:
    """The first of the worst outcomes, with the largest figures of them all."""
    worst = max(outcomes, key=_rank)
    fields = {key: value for outcome in outcomes for key, value in outcome.fields.items() if key == "ran_as"}
    fields |= worst.fields
    for key in _LARGEST:
        fields[key] = max((o.fields[key] for o in outcomes if o.fields.get(key) is not None), default=None)
    if fields.get("draw") == "ordinary":
        fields["draw"] = None
    if fields.get("draw"):
        fields["reason"] = f"with {fields['draw']}, {fields['reason']}"
    if fields.get("flaky"):
        fields["reason"] += "; flaky: it did not happen again when rerun"
    return Outcome(worst.verdict, fields, worst.code)


def may_have_corrupted(outcome: Outcome) -> bool:
    """Whether the process may have had a stray write, which would crash a later case.

    So it is after the rerun of a crash, and after generated code that is wrong on ordinary values.
    """
    fields = outcome.fields
    is_ordinary = fields.get("draw") in (None, "ordinary")
    return outcome.verdict == "crash" or (
        outcome.verdict == "mismatch"
        and is_ordinary
        and bool(fields.get("worst"))
        and fields.get("executed_as") == "generated"
    )


def weakness(eager: Sequence[Outcome]) -> str | None:
    """What would have passed on every draw."""
    found = [outcome.weaknesses for outcome in eager if outcome.verdict in COMPARED]
    kinds = sorted(frozenset.intersection(*found)) if found else []
    return f"a {' or '.join(kinds)} output would have passed" if kinds else None


def note_agreement(outcomes: Mapping[str, Outcome], families: Mapping[str, str]) -> None:
    """The reference is eager's own kernel. If independent compilers agree against it, and none with it, suspect it."""
    verdicts = {label: outcome.verdict for label, outcome in outcomes.items()}
    eager_is_wrong = verdicts.pop(EAGER, None) == "mismatch"
    right = [label for label, verdict in verdicts.items() if verdict in ("match", "imprecise")]
    if eager_is_wrong and right:
        outcomes[EAGER].fields["reason"] += f"; eager is the wrong one: the reference agrees with {' and '.join(right)}"
    if eager_is_wrong or right:
        return
    groups: dict[str, list[str]] = {}
    for label, outcome in outcomes.items():
        if outcome.verdict == "mismatch" and outcome.fields.get("worst"):
            groups.setdefault(str(outcome.fields["worst"]), []).append(label)
    for labels in groups.values():
        if len({families[label] for label in labels}) > 1:
            for label in labels:
                others = " and ".join(other for other in labels if families[other] != families[label])
                outcomes[label].fields["suspect"] = EAGER
                outcomes[label].fields["reason"] += f"; eager is suspected: the same value comes from {others}"
