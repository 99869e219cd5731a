"""Known issues: which findings they label, and when one has stopped reproducing."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from difftest.results import PASSED, CaseRecord, KnownRecord, Result
from difftest.settings import EAGER, PROFILES

Versions = Mapping[str, Mapping[str, str]]
"""Each backend's libraries, as a run's identity has them."""

_INPUT_DTYPE = re.compile(r"^\w+ = T\(\[[^\]]*\], (\w+)", re.MULTILINE)


@dataclass(frozen=True)
class KnownIssue:
    """docs/ci.md describes the fields. A part of the pattern that is left empty matches anything."""

    id: str
    reason: str
    backend: tuple[str, ...]
    verdict: tuple[str, ...]
    link: str | None = None
    versions: Mapping[str, SpecifierSet] = field(default_factory=dict)
    device: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    cases: tuple[str, ...] = ()
    mode: tuple[str, ...] = ()
    module: tuple[str, ...] = ()
    stage: tuple[str, ...] = ()
    values: tuple[str, ...] = ()
    kind: tuple[str, ...] = ()
    draw: tuple[str, ...] = ()
    program: re.Pattern[str] | None = None
    message: re.Pattern[str] | None = None
    examples: tuple[str, ...] = ()

    def covers(self, case: CaseRecord, result: Result) -> bool:
        """Whether the issue is about this case, backend and profile, whatever came of them."""
        return (
            _fits(result.backend, self.backend)
            and _fits(result.device, self.device)
            and _fits(result.values, self.values)
            and _fits(case.mode, self.mode)
            and (case.file is None or not (self.ops or self.dtypes))  # a model lists neither
            and all(_fits(op, self.ops) or _fits(op.rpartition(".")[0], self.ops) for op in case.ops)
            and (not self.cases or _is_among(case, self.cases))
            and (not self.dtypes or not _dtypes(case, result).isdisjoint(self.dtypes))
            and (self.program is None or self.program.search(case.program) is not None)
        )

    def describes(self, case: CaseRecord, result: Result) -> bool:
        """Whether the result fits the whole pattern, on any version."""
        return (
            result.verdict in self.verdict
            and self.covers(case, result)
            and _fits(result.kind, self.kind)
            and _fits(result.draw, self.draw)
            and _fits(result.where["module"] if result.where else None, self.module)
            and _fits(result.where["stage"] if result.where else None, self.stage)
            and (self.message is None or self.message.search(result.reason or "") is not None)
        )

    def affects(self, backend: str, versions: Versions) -> bool:
        """A library that the backend does not report, or whose version is no number, is outside every range."""
        installed = {**versions.get(EAGER, {}), **versions.get(backend, {})}
        try:
            return all(
                wanted.contains(Version(installed.get(library, "")), prereleases=True)
                for library, wanted in self.versions.items()
            )
        except InvalidVersion:
            return False


def _fits(text: str | None, globs: Sequence[str]) -> bool:
    return not globs or (text is not None and any(text == glob or fnmatchcase(text, glob) for glob in globs))


def _is_among(case: CaseRecord, names: Sequence[str]) -> bool:
    return any(name in names for name in (case.id, case.name, *case.aliases))


def _dtypes(case: CaseRecord, result: Result) -> set[str]:
    """Those of the inputs, after `--dtype`."""
    return {(result.dtype or name) if name == "f16" else name for name in _INPUT_DTYPE.findall(case.program)}


def label(
    issues: Sequence[KnownIssue], cases: Mapping[str, CaseRecord], results: Iterable[Result], versions: Versions
) -> None:
    """Set each result's `known` to the first issue that explains it, or to None."""
    for result in results:
        fitting = (i for i in issues if i.describes(cases[result.case], result) and i.affects(result.backend, versions))
        result.known = next((issue.id for issue in fitting), None)


def review(
    issues: Sequence[KnownIssue], cases: Mapping[str, CaseRecord], results: Sequence[Result], versions: Versions
) -> list[KnownRecord]:
    """What labelled results say about each issue. An issue that they say nothing about is left out."""
    records = []
    for issue in issues:
        fitting = [result for result in results if issue.describes(cases[result.case], result)]
        record = KnownRecord(
            issue.id,
            issue.reason,
            issue.link,
            labelled=sorted({result.case for result in fitting if result.known == issue.id}),
            other_versions=sorted({result.case for result in fitting if result.known is None}),
            passed=[] if fitting else _passed_examples(issue, cases, results, versions),
        )
        if record.labelled or record.other_versions or record.passed:
            records.append(record)
    return records


def _passed_examples(
    issue: KnownIssue, cases: Mapping[str, CaseRecord], results: Sequence[Result], versions: Versions
) -> list[str]:
    """The examples that had every chance to show the issue, and were right.

    Other cases that fit the pattern prove nothing, since few bugs show at every size. Nor does an example that was
    skipped, replayed in another dtype, or run without a profile that it may need.
    """
    trials: dict[tuple[str, str], list[Result]] = {}
    for result in results if issue.examples else ():
        case = cases[result.case]
        if _is_among(case, issue.examples) and issue.covers(case, result) and issue.affects(result.backend, versions):
            trials.setdefault((result.case, result.backend), []).append(result)
    return sorted(
        {
            case_id
            for (case_id, _), tried in trials.items()
            if {result.values for result in tried} >= set(issue.values or PROFILES)
            and all(result.verdict in PASSED and (result.dtype in (None, "f16") or issue.dtypes) for result in tried)
        }
    )
