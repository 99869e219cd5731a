"""What triage stores: `findings/ID/`. Later releases may add fields to `finding.json`, and remove none."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TypedDict

from difftest.errors import UsageError
from difftest.results import FINDINGS, Verdict
from difftest.results.blame import Blame, Experiment
from difftest.results.records import Where
from difftest.results.symptoms import Symptom
from difftest.store.export import replace_file
from difftest.triage.causes import Signature, cause_id

FORMAT_VERSION = 1
FOLDER = "findings"
RECORD, PROGRAM, SCRIPT, DRAFT = "finding.json", "reduced.prog", "repro.py", "issue.md"


class Reduction(TypedDict, total=False):
    finished: bool
    calls: list[int]
    elements: list[int]
    """Each before and after."""
    compilations: int
    fault: str | None


NEEDS_CARD = "Found in a simulation of Inductor's GPU code, and not yet confirmed on a card."


class Confirmation(TypedDict, total=False):
    """The status and output of running the reproducer, or the problem that left none."""

    confirmed: bool
    status: int | None
    output: str
    problem: str
    needs_card: bool
    """It is CUDA code for a simulated finding, and no card has run it."""


@dataclass
class Finding:
    id: str
    backend: str
    verdict: Verdict
    title: str
    reason: str
    """Of the reduced program's result."""
    blame: Blame
    cases: list[str] = field(default_factory=list)
    """The first is the one that was reduced."""
    models: list[str] = field(default_factory=list)
    ops: list[str] = field(default_factory=list)
    """The reduced program's calls."""
    where: Where | None = None
    """For a model, where its first case went wrong."""
    needs: list[str] = field(default_factory=list)
    experiments: list[Experiment] = field(default_factory=list)
    reproduced: bool = True
    flaky: bool = False
    known: str | None = None
    listed: str | None = None
    """The name of the listed bug that it looks like. Unlike `known`, it excuses nothing."""
    reduction: Reduction = field(default_factory=Reduction)
    reproducer: Confirmation = field(default_factory=Confirmation)
    versions: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    cause: str = ""
    """The id that findings with one root cause share."""
    like: str | None = None
    """The finding that explains these cases, if none of them was reduced. The blame and the files are that one's."""
    simulated: bool = False
    signatures: list[Signature] = field(default_factory=list)
    """What grouping knows of it. This is no interface."""
    format: int = FORMAT_VERSION

    @property
    def symptom(self) -> Symptom:
        return Symptom(self.verdict, self.signatures[0].sort if self.signatures else "")


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """New before known, then by severity, then by the models and cases that they touch."""

    def rank(f: Finding) -> tuple[Any, ...]:
        reach = (f.like is not None, -len(f.models), -len(f.cases))
        return not f.reproduced, f.known is not None, f.symptom.severity, *reach, f.id

    return sorted(findings, key=rank)


def folder_of(run: Path, finding: Finding) -> Path:
    return run / FOLDER / finding.id


def write_finding(run: Path, finding: Finding) -> None:
    replace_file(folder_of(run, finding) / RECORD, [json.dumps(asdict(finding), indent=2, allow_nan=False), "\n"])


def copy_findings(runs: Iterable[Path], folder: Path) -> None:
    """Those that the folder has already stay as they are."""
    for run in runs:
        for finding in read_findings(run):
            if not folder_of(folder, finding).exists():
                shutil.copytree(folder_of(run, finding), folder_of(folder, finding))


def _read_cause(record: dict[str, Any]) -> None:
    """Earlier releases kept the one signature under `cause`."""
    stored = record.get("cause")
    signatures = [stored] if stored and isinstance(stored, dict) else record.get("signatures", ())
    record["signatures"] = found = [Signature(**each) for each in signatures]
    if not stored or not isinstance(stored, str):
        about = (record["backend"], record["verdict"], record["blame"])
        record["cause"] = cause_id(*about, found[0]) if found else record["id"]


def read_findings(run: Path) -> list[Finding]:
    """Ranked. A folder without its record is one that an interrupted triage did not finish."""
    names = {each.name for each in fields(Finding)}
    found = []
    for path in sorted((run / FOLDER).glob(f"*/{RECORD}")):
        try:
            record = json.loads(path.read_text(encoding="utf-8-sig"))
            if record["format"] > FORMAT_VERSION:
                cause = f"has format {record['format']}, and this difftest reads up to {FORMAT_VERSION}: upgrade it"
                raise UsageError(f"{path} {cause}")
            record["id"], record["blame"] = path.parent.name, Blame(**record["blame"])
            record["experiments"] = [Experiment(**each) for each in record.get("experiments", ())]
            _read_cause(record)
            found.append(Finding(**{key: record[key] for key in names & record.keys()}))
            if found[-1].verdict not in FINDINGS:
                raise ValueError(f"{found[-1].verdict!r} is no verdict of a finding")
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}:{error.lineno}: {error.msg}. Remove its folder to triage it again.") from None
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UsageError(f"{path} cannot be read: {error!r}. Remove its folder to triage it again.") from None
    return ranked(found)
