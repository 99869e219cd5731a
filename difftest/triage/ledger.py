"""A run's findings, and the failures that each explains. One thread uses it at a time."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from difftest.results.symptoms import Severity
from difftest.triage.causes import Signature, compiler_of, is_generators_own, variants_of
from difftest.triage.findings import RECORD, Finding, folder_of, write_finding
from difftest.triage.grouping import Failure, is_evident, is_of_its_family, learn


class Ledger:
    def __init__(self, folder: Path, findings: Sequence[Finding]) -> None:
        self._folder, self.findings = folder, {finding.id: finding for finding in findings}
        # Without the label of a known issue, which may have come or gone since.
        self._homes = {(case, f.backend, f.verdict, f.symptom.sort): f for f in findings for case in f.cases}
        self._twins: dict[object, list[Finding]] = {}
        self._unsaved: set[str] = set()

    def has(self, failure: Failure) -> bool:
        if (home := self._homes.get(failure.key)) is not None:
            self._note_twin(self.findings.get(home.like or "", home), failure)
        return home is not None

    def save(self) -> None:
        while self._unsaved:
            write_finding(self._folder, self.findings[self._unsaved.pop()])

    def _note_twin(self, finding: Finding, failure: Failure) -> None:
        if finding.reproduced:
            self._twins.setdefault(failure.twin, []).append(finding)

    def _peers(self, failure: Failure) -> Iterator[tuple[Finding, Signature]]:
        """What has been reduced on the failure's compiler, with its symptom."""
        compiler = compiler_of(failure.result.backend)
        for finding in self.findings.values():
            if finding.like is None and finding.verdict == failure.symptom.verdict:
                for signature in finding.signatures if compiler_of(finding.backend) == compiler else ():
                    if signature.sort == failure.symptom.sort or failure.raises_as(signature):
                        yield finding, signature

    def absorb(self, failure: Failure) -> bool:
        """Give the failure to a finding that explains it with no experiment, if there is one."""
        backend = failure.result.backend
        twins = (
            finding
            for finding in self._twins.get(failure.twin, ())
            if finding.blame.is_shared or compiler_of(finding.backend) == compiler_of(backend)
        )
        alike = (
            finding
            for finding, signature in self._peers(failure)
            # A failure that did not happen again says nothing about any that differ from it.
            if (finding.backend == backend and failure.look in signature.looks)
            or (finding.reproduced and failure.raises_as(signature))
            or (_reaches(finding, failure) and is_evident(signature, failure))
            or (_reaches(finding, failure) and is_of_its_family(finding.blame, signature, failure))
        )
        if (home := next(twins, None) or next(alike, None)) is not None:
            self.join(home, failure)
        return home is not None

    def suspects(self, failure: Failure) -> list[tuple[Finding, Signature]]:
        """The findings whose operators lead to what is wrong, the most particular first."""
        found = [
            (finding, signature)
            for finding, signature in self._peers(failure)
            if _reaches(finding, failure) and set(signature.ops) <= failure.upstream and not signature.origin
        ]
        return sorted(found, key=lambda pair: (-len(pair[1].ops) - len(pair[1].traits), -len(pair[0].cases)))

    def merge(self, finding: Finding, failure: Failure) -> bool:
        """Give the failure to an earlier finding, if this new one would add nothing to that."""
        (new,) = finding.signatures
        is_minor = failure.symptom.severity >= Severity.ERROR
        for peer in self.findings.values() if finding.reproduced else ():
            if peer.like is not None or peer.cause != finding.cause or not peer.reproduced:
                continue
            same = [s for s in peer.signatures if s.outline == new.outline and s.shows(new.pattern)]
            if same or is_minor:
                known = next((s for s in same if (s.ops, s.traits) == (new.ops, new.traits)), new)
                peer.signatures += [new] if known is new else []
                learn(known, failure)
                self._unsaved.add(peer.id)
                self.join(peer, failure)
                return True
        return False

    def enter(self, finding: Finding, failure: Failure) -> None:
        """A new finding, whose other files are written."""
        self.findings[finding.id] = finding
        learn(finding.signatures[0], failure)
        self.join(finding, failure)

    def join(self, finding: Finding, failure: Failure) -> None:
        """On another backend or under another label, the failure goes to a finding that is like this one."""
        wanted = (finding.id, failure.result.backend, failure.result.known)
        homes = (f for f in self.findings.values() if (f.like or f.id, f.backend, f.known) == wanted)
        home = next(homes, None) or self._copy(finding, failure)
        if failure.case.id not in home.cases:
            home.cases.append(failure.case.id)
        home.models = sorted({*home.models, *failure.case.models})
        self._note_twin(finding, failure)
        self._unsaved.add(home.id)

    def _copy(self, finding: Finding, failure: Failure) -> Finding:
        result = failure.result
        copy = replace(
            finding,
            id=failure.name_for(finding.ops),
            backend=result.backend,
            cases=[],
            models=[],
            where=result.where,
            known=result.known,
            like=finding.id,
            signatures=[replace(finding.signatures[0], sort=failure.symptom.sort, looks=[])],
            seconds=0.0,
        )
        source, target = folder_of(self._folder, finding), folder_of(self._folder, copy)
        shutil.copytree(source, target, ignore=shutil.ignore_patterns(RECORD), dirs_exist_ok=True)
        self.findings[copy.id] = copy
        return copy


def _reaches(finding: Finding, failure: Failure) -> bool:
    """Whether the guilty code runs in the failure's variant of the compiler too."""
    theirs, ours = variants_of(finding.backend), variants_of(failure.result.backend)
    has_other_code = failure.result.simulated != finding.simulated and is_generators_own(finding.blame)
    return finding.reproduced and theirs <= ours and not has_other_code
