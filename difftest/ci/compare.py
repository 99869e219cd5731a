"""What changed between two runs, and which of the changes are regressions."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from difftest.ci.code import Pair, compare_code
from difftest.ci.pairing import obvious_pairs, renamed, require
from difftest.ci.speed import Timing, is_slower, margin, stall, timings
from difftest.errors import UsageError
from difftest.results import FINDINGS, PASSED, CaseRecord, Result
from difftest.results.symptoms import Symptom
from difftest.settings import EAGER
from difftest.store import StoredRun
from difftest.store.changes import KINDS, Change, Comparison, Speed
from difftest.store.database import differences
from difftest.store.merging import is_mixed

_INPUTS = ("seed", "dtype", "full-size", "device")
_CLOCK = ("dtype", "full-size", "device", "hardware", "threads")
# A backend that refuses or hangs gives no wrong answer. Memory corruption shows now as a crash, now as a mismatch.
_GRAVE = ("mismatch", "crash")
# The largest error is one element's, and moves with the order of a sum. It must grow by these factors to count.
_WITH_VERDICT, _WITHOUT_VERDICT = 2, 8

_NEWER = ("code", "environment", "setup")


def compare_runs(
    old: StoredRun, new: StoredRun, old_name: str, new_name: str, paired: Mapping[str, str] | None = None
) -> Comparison:
    """`paired` has old backends by new ones. The two runs may then be one.

    Raises `UsageError` if the runs have no result in common, or none but eager's when both have other backends.
    """
    if paired := dict(paired or obvious_pairs(old, new)):
        require(old.backends, list(paired.values()), old_name)
        require(new.backends, list(paired), new_name)
        if old_name == new_name:  # its other backends would only be compared with themselves
            old, new = renamed(old, paired), renamed(new, {name: name for name in paired})
        else:
            old = renamed(old, {name: name for name in old.backends if name in new.backends} | paired)
    edited = _edited_models(old, new)
    before, after = ({result.key: result for result in run.results} for run in (old, new))
    pairs = [(before[key], result) for key, result in after.items() if key in before]
    with_compilers = len(old.backends) > 1 and len(new.backends) > 1
    if not any(result.backend != EAGER or not with_compilers for _, result in pairs):
        complaint = f"{old_name} and {new_name} have no case in common on the same backend and value profile"
        complaint += ". --pair OLD=NEW compares backends of different names" * (old.backends != new.backends)
        raise UsageError(". ".join([complaint, *edited]))
    first, second = old.identity, new.identity
    other_inputs, other_clock = ([k for k in keys if first.get(k) != second.get(k)] for keys in (_INPUTS, _CLOCK))

    flaky = {(result.case, result.backend) for result in (*old.results, *new.results) if result.flaky}
    changes = []
    for was, now in pairs:
        found = _verdict_change(was, now, (now.case, now.backend) in flaky)
        if found is None and not other_inputs:
            found = _accuracy_change(was, now, is_model=new.cases[now.case].file is not None)
        if found is not None:
            changes.append(_change(new.cases, was, now, *found))
    for key, result in after.items():
        if key not in before and result.verdict in FINDINGS:
            changes.append(_change(new.cases, None, result, "new finding", False, _outcome(result)))

    speeds, code, code_changes = {}, {}, []
    mixed = is_mixed(first) or is_mixed(second)
    compares_speed = not (other_clock or mixed)
    for backend in new.backends:
        if not (own := [pair for pair in pairs if pair[1].backend == backend != EAGER]):
            continue
        code[backend], found_changes = compare_code(old, new, own, compares_speed)
        code_changes += found_changes
        if not compares_speed:
            continue
        changed: dict[str, Change] = {}
        # Where both clocks have something to say, the GPU's own stands.
        for timed in filter(None, (_timed(own, on_device=False), _timed(own, on_device=True))):
            clocks = [timing for _, timing in timed]
            ratio = statistics.geometric_mean(later.speedup / earlier.speedup for earlier, later in clocks)
            speeds[backend] = Speed(len(timed), ratio, margin(clocks), stall(clocks))
            changed |= {change.case: change for change in _speed_changes(new.cases, timed, speeds[backend])}
        changes += changed.values()

    caveats = [*edited]
    if other_inputs:
        caveats.append(f"The runs differ in {' and '.join(other_inputs)}, so a change need not be a backend's doing.")
    if other_clock:
        caveats.append(f"Speed is not compared, because the runs differ in {' and '.join(other_clock)}.")
    elif mixed:
        caveats.append("Speed is not compared, because the runs' cases were spread over different hardware.")
    elif cached := len({(now.case, now.backend) for _, now in pairs if now.cached and now.speedup}):
        caveats.append(f"{cached:,} timings of {new_name} are from the cache and not compared: run it with --no-cache.")
    return Comparison(
        old=old_name,
        new=new_name,
        differences=differences(_recorded_in(first, second), _recorded_in(second, first)),
        caveats=caveats,
        shared=len(pairs),
        only_old=_cases_by_backend(before, after),
        only_new=_cases_by_backend(after, before),
        speed=speeds,
        changes=_distinct(changes),
        pairs=dict(paired or {}),
        code=code,
        code_changes=code_changes,
    )


def _edited_models(old: StoredRun, new: StoredRun) -> list[str]:
    """The caveat, if a model's file differs between the runs, which makes it another case."""
    gone, come = (
        {(case.name, case.mode) for case in ours.cases.values() if case.file and case.id not in theirs.cases}
        for ours, theirs in ((old, new), (new, old))
    )
    names = sorted({str(name) for name, _ in gone & come})
    return [f"These models are not compared, because their files have changed: {', '.join(names)}."] if names else []


def _recorded_in(identity: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """Without what the other run, of an earlier release, did not record."""
    return {key: value for key, value in identity.items() if key in other or key not in _NEWER}


def _change(
    cases: Mapping[str, CaseRecord], old: Result | None, new: Result, kind: str, is_worse: bool, detail: str
) -> Change:
    return Change(
        kind=kind,
        regression=is_worse and new.known is None,
        case=new.case,
        title=cases[new.case].title,
        backend=new.backend,
        values=new.values,
        old=old.verdict if old else None,
        new=new.verdict,
        detail=detail,
        known=new.known,
    )


def _outcome(result: Result) -> str:
    return f"{result.verdict}: {result.reason}" if result.reason else result.verdict


def _moves(old: Result, new: Result) -> list[str]:
    """How the place of a model's fault has changed. Kernels' names and files' paths change without meaning anything."""
    if old.where is None or new.where is None:
        return []
    parts = [("module", old.where["module"], new.where["module"]), ("stage", old.where["stage"], new.where["stage"])]
    return [f"the {name} was {was!r}, now {now!r}" for name, was, now in parts if None not in (was, now) and was != now]


def _verdict_change(old: Result, new: Result, is_flaky: bool) -> tuple[str, bool, str] | None:
    """The kind of change, whether it is for the worse, and its description."""
    was_wrong, is_wrong = old.verdict in FINDINGS, new.verdict in FINDINGS
    was_right, is_right = old.verdict in PASSED, new.verdict in PASSED
    detail = f"was {old.verdict}, now {_outcome(new)}"
    moves = _moves(old, new) if was_wrong and is_wrong else []
    if (was_right and is_right) or (Symptom.of(old) == Symptom.of(new) and not moves):
        return None
    detail = "; ".join([*moves, detail])
    if is_wrong and is_flaky:
        return "flaky", False, detail
    if is_wrong:
        is_broken = not was_wrong or (new.verdict in _GRAVE and old.verdict not in _GRAVE)
        return "broken" if is_broken else "fails differently", is_broken, detail
    if is_right and was_wrong:
        return "flaky" if is_flaky else "fixed", False, f"now {new.verdict}, was {_outcome(old)}"
    if is_right:
        return "newly compared", False, detail
    return ("no longer compared", was_right, detail) if was_right or was_wrong else None


def _accuracy_change(old: Result, new: Result, is_model: bool) -> tuple[str, bool, str] | None:
    if old.verdict not in PASSED or new.verdict not in PASSED:
        return None
    if is_model:  # its error is now that of an output and now that of one kernel, so only its verdicts compare
        old, new = replace(old, ref_max_ulp=None), replace(new, ref_max_ulp=None)
    detail = f"was {old.verdict}, now {_outcome(new)}"
    if old.ref_max_ulp is not None and new.ref_max_ulp is not None:
        detail = f"{old.ref_max_ulp:.3g} ULP from the reference, then {new.ref_max_ulp:.3g}; {detail}"
    if _is_less_accurate(old, new):
        return "less accurate", new.verdict == "imprecise", detail
    return ("more accurate", False, detail) if _is_less_accurate(new, old) else None


def _is_less_accurate(first: Result, second: Result) -> bool:
    falls = (first.verdict, second.verdict) == ("match", "imprecise")
    if first.ref_max_ulp is None or second.ref_max_ulp is None:
        return falls
    if falls:
        return second.ref_max_ulp > _WITH_VERDICT * first.ref_max_ulp
    return first.verdict == second.verdict and second.ref_max_ulp > _WITHOUT_VERDICT * max(first.ref_max_ulp, 1)


def _timed(pairs: Sequence[Pair], on_device: bool) -> list[tuple[Pair, tuple[Timing, Timing]]]:
    """One entry for each case, whose profiles carry the same timing."""
    timed: dict[str, tuple[Pair, tuple[Timing, Timing]]] = {}
    for old, new in pairs:
        if both := timings(old, new, on_device):
            timed.setdefault(new.case, ((old, new), both))
    return list(timed.values())


def _speed_changes(
    cases: Mapping[str, CaseRecord], timed: Sequence[tuple[Pair, tuple[Timing, Timing]]], noise: Speed
) -> Iterator[Change]:
    for pair, (then, now) in timed:
        unit = "us on the GPU" if now.on_device else "us"
        detail = f"{then.time:,.0f} {unit}, then {now.time:,.0f}; speedup {then.speedup:.3g}x, then {now.speedup:.3g}x"
        if is_slower(then, now, noise.margin, noise.margin_us):
            yield _change(cases, *pair, "slower", True, detail)
        elif is_slower(now, then, noise.margin, noise.margin_us):
            yield _change(cases, *pair, "faster", False, detail)


def _cases_by_backend(
    ours: Mapping[tuple[str, str, str], Result], theirs: Mapping[tuple[str, str, str], Result]
) -> dict[str, list[str]]:
    found: dict[str, set[str]] = {}
    for case, backend, _ in ours.keys() - theirs.keys():
        found.setdefault(backend, set()).add(case)
    return {backend: sorted(found[backend]) for backend in sorted(found)}


def _distinct(changes: Sequence[Change]) -> list[Change]:
    """Regressions first. A change that several profiles show is listed once."""
    found: dict[tuple[str, str, str, str], Change] = {}
    for change in sorted(changes, key=lambda c: (not c.regression, KINDS.index(c.kind), c.backend, c.title, c.values)):
        found.setdefault((change.kind, change.case, change.backend, change.new), change)
    return list(found.values())
