"""What fails a run. Its exit status and its files for CI all follow from this."""

from difftest.results import COMPARED
from difftest.results.verdicts import BAD_MODEL
from difftest.settings import EAGER
from difftest.store import StoredRun

DEFAULT_FAIL_ON = ("mismatch", "crash")
SKIP_INVALID = "skip invalid"


def failures(run: StoredRun) -> dict[tuple[str, str], str]:
    """Why each case and backend that fails the run does so."""
    found: dict[tuple[str, str], str] = {}
    fail_on = run.fail_on
    if (comparison := run.comparison) is not None:
        for change in comparison.regressions:
            if fail_on is None or change.new in fail_on:
                found.setdefault((change.case, change.backend), f"{change.kind}: {change.detail}")
        if comparison.old != comparison.new:  # a run is no baseline for itself
            return found
    for result in run.results:
        if result.known is None and result.verdict in (DEFAULT_FAIL_ON if fail_on is None else fail_on):
            found.setdefault((result.case, result.backend), f"{result.verdict}: {result.reason}")
    return found


def bad_models(run: StoredRun) -> list[str]:
    """What is wrong with models' own files. Each names its file, and is listed once."""
    return list(dict.fromkeys(str(result.reason) for result in run.results if result.kind == BAD_MODEL))


def unchecked_files(run: StoredRun) -> set[str | None]:
    """The models' files that were bad in every mode and profile. They are bad input, except with --skip-invalid."""
    bad, good = (
        {run.cases[result.case].file for result in run.results if (result.kind == BAD_MODEL) is wanted}
        for wanted in (True, False)
    )
    return set() if run.meta.get(SKIP_INVALID) else bad - good


def compared_nothing(run: StoredRun) -> str | None:
    """The complaint, if the run says nothing about a backend that was asked for. Eager counts only when alone."""
    compared = {result.backend for result in run.results if result.verdict in COMPARED}
    asked = [name for name in run.backends if name != EAGER] or [EAGER]
    complaints = []
    for name in (name for name in asked if name not in compared):
        first = next((result for result in run.results if result.backend == name and result.kind != BAD_MODEL), None)
        complaints.append(f"{name} compared nothing" + (f": {first.verdict}: {first.reason}" if first else ""))
    return "; ".join(complaints) or None
