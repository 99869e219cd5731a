"""The report's list of what is wrong: triage's findings, and a rough grouping of the failures that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from difftest.results import FINDINGS, CaseRecord, Result
from difftest.results.symptoms import Symptom
from difftest.store import StoredRun
from difftest.triage.findings import Finding

# The cases of one problem whose code and error profiles the report holds.
_SHOWN = 3


@dataclass
class Problem:
    backend: str
    verdict: str
    known: str | None
    title: str
    finding: Finding | None = None
    results: dict[str, Result] = field(default_factory=dict)
    """By case."""
    models: set[str] = field(default_factory=set)

    @property
    def reason(self) -> str:
        return self.finding.reason if self.finding else self.worst[0].reason or ""

    @property
    def worst(self) -> list[Result]:
        """The case that triage reduced, then those with the largest errors."""
        reduced = self.finding.cases[0] if self.finding else None
        results = self.results.values()
        return sorted(results, key=lambda r: (r.case != reduced, -(r.ref_max_ulp or 0), r.elements or 0))[:_SHOWN]


def models_of(case: CaseRecord) -> list[str]:
    """The models that use a program, or the one that the case is."""
    return [case.name] if case.file and case.name else list(case.models)


def problems(run: StoredRun, findings: Sequence[Finding]) -> list[Problem]:
    """New before known, then by severity, then by the models and cases that they touch."""
    owners: dict[tuple[str, str, str], list[Finding | None]] = {}
    for finding in findings:
        for member in finding.cases:
            owners.setdefault((member, finding.backend, finding.verdict), []).append(finding)
    found: dict[object, Problem] = {}
    seen: set[tuple[str, str, str]] = set()
    for result in run.results:
        key = (result.case, result.backend, result.verdict)
        if result.verdict not in FINDINGS or key in seen:
            continue
        seen.add(key)
        case, owner = run.cases[result.case], owners.get(key)
        for finding_or_none in owner or [None]:
            sort = Symptom.of(result).sort
            name = finding_or_none.id if finding_or_none else (*key[1:], result.known or (case.title, sort))
            if name not in found:
                ops = finding_or_none.ops if finding_or_none and case.file is None else []
                title = " → ".join(ops) or case.title
                found[name] = Problem(result.backend, result.verdict, result.known, title, finding_or_none)
            found[name].results[case.id] = result
            found[name].models.update(models_of(case))

    def rank(p: Problem) -> tuple[bool, int, bool, int, int]:
        return p.known is not None, FINDINGS.index(p.verdict), p.finding is None, -len(p.models), -len(p.results)

    return sorted(found.values(), key=rank)
