"""From the outcomes of a profile's draws to the fields of its one result."""

from collections.abc import Mapping, Sequence

from difftest.runner.messages import INTERNAL, Outcome
from difftest.runner.settings import EAGER
from difftest.store import COMPARED, VERDICTS

_LARGEST = ("max_abs", "max_rel", "max_ulp", "ref_max_ulp")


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
