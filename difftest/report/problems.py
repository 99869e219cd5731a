"""The list of what is wrong: triage's causes, and a rough grouping of the failures that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from difftest.report.wording import counted
from difftest.results import FINDINGS, CaseRecord, Result
from difftest.results.symptoms import Severity, Symptom, essence
from difftest.store import StoredRun
from difftest.triage.causes import compiler_of
from difftest.triage.findings import Finding

# The cases of one problem whose code and error profiles the report holds.
_SHOWN = 3


@dataclass
class Problem:
    """A finding, or failures of one backend that look alike."""

    backend: str
    verdict: str
    known: str | None
    title: str
    severity: Severity
    group: object
    """Equal for the problems of one entry."""
    finding: Finding | None = None
    results: dict[str, Result] = field(default_factory=dict)
    """By case."""
    models: set[str] = field(default_factory=set)
    number: int = 0
    """Its place among all of a run's."""

    @property
    def reason(self) -> str:
        return self.finding.reason if self.finding else self.worst[0].reason or ""

    @property
    def worst(self) -> list[Result]:
        """The case that triage reduced, then those with the largest errors."""
        reduced = self.finding.cases[0] if self.finding else None
        results = self.results.values()
        return sorted(results, key=lambda r: (r.case != reduced, -(r.ref_max_ulp or 0), r.elements or 0))[:_SHOWN]


@dataclass
class Entry:
    """The problems that have one cause or, before triage, that seem to."""

    problems: list[Problem]
    number: int = 0

    @property
    def first(self) -> Problem:
        return self.problems[0]

    @property
    def cause(self) -> str | None:
        return self.first.finding.cause if self.first.finding else None

    @property
    def known(self) -> str | None:
        """A failure that no issue labels makes the entry new."""
        return self.first.known if all(problem.known for problem in self.problems) else None

    @property
    def backends(self) -> list[str]:
        return sorted({problem.backend for problem in self.problems})

    @property
    def cases(self) -> list[str]:
        return list(dict.fromkeys(case for problem in self.problems for case in problem.results))

    @property
    def models(self) -> set[str]:
        return {model for problem in self.problems for model in problem.models}


def models_of(case: CaseRecord) -> list[str]:
    """The models that use a program, or the one that the case is."""
    return [case.name] if case.file and case.name else list(case.models)


def _likeness(case: CaseRecord, result: Result) -> object:
    if result.known:
        return "known", result.known
    raised = result.origin and (result.origin, essence(result.message or ""))
    return compiler_of(result.backend), result.verdict, raised or (case.title, Symptom.of(result).sort)


def problems(run: StoredRun, findings: Sequence[Finding]) -> list[Problem]:
    """The worst first. Of equals, those that were reduced lead, then those that touch the most models and cases."""
    owners: dict[tuple[str, str, str], list[Finding]] = {}
    for finding in findings:
        for member in finding.cases:
            owners.setdefault((member, finding.backend, finding.verdict), []).append(finding)
    found: dict[object, Problem] = {}
    for result in (result for result in run.results if result.verdict in FINDINGS):
        case, symptom = run.cases[result.case], Symptom.of(result)
        own = owners.get((result.case, result.backend, result.verdict), ())
        fitting: list[Finding | None] = [
            each for each in own if result.verdict != "mismatch" or each.symptom.sort in ("", symptom.sort)
        ]
        for owner in fitting or [None]:
            group = owner.cause if owner else _likeness(case, result)
            name = owner.id if owner else (result.backend, result.verdict, group)
            if name not in found:
                title = " → ".join(owner.ops if owner and case.file is None else []) or case.title
                found[name] = Problem(
                    result.backend, result.verdict, result.known, title, symptom.severity, group, owner
                )
            found[name].results.setdefault(case.id, result)
            found[name].models.update(models_of(case))

    def rank(p: Problem) -> tuple[int, ...]:
        is_reduced = p.finding is not None and p.finding.reproduced and p.finding.like is None
        return p.severity, not is_reduced, -len(p.models), -len(p.results)

    ranked = sorted(found.values(), key=rank)
    for number, problem in enumerate(ranked):
        problem.number = number
    return ranked


def entries(ranked: Sequence[Problem]) -> list[Entry]:
    """New before known, and last of each what did not happen again. Then by severity, and by what they touch."""
    groups: dict[object, Entry] = {}
    for problem in ranked:
        groups.setdefault(problem.group, Entry([])).problems.append(problem)

    def rank(entry: Entry) -> tuple[int, ...]:
        finding, reach = entry.first.finding, (-len(entry.models), -len(entry.cases))
        is_gone = finding is not None and not finding.reproduced
        return entry.known is not None, is_gone, entry.first.severity, finding is None, *reach

    found = sorted(groups.values(), key=rank)
    for number, entry in enumerate(found):
        entry.number = number
    return found


def headline(new: Sequence[Entry]) -> str:
    causes = sum(entry.cause is not None for entry in new)
    rest = counted(len(new) - causes, "finding" if causes else "new finding")
    if not causes:
        return rest if new else "No new findings"
    return counted(causes, "new cause") + (f" and {rest} not triaged" if causes < len(new) else "")
