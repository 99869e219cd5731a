"""Version 1 of each format beside a run's database. The files in `pinned/` are never regenerated."""

import json
import struct
from dataclasses import asdict
from pathlib import Path

from difftest.ci.known_files import load_known
from difftest.sources import load
from difftest.sources.values import read_values
from difftest.store.changes import Comparison
from difftest.triage.findings import read_findings

PINNED = Path(__file__).parent / "pinned"


def test_a_finding_keeps_every_field_and_its_cause():
    (finding,) = read_findings(PINNED)
    stored = json.loads((PINNED / "findings" / finding.id / "finding.json").read_text())
    now = asdict(finding)
    for old, new in ((stored.pop("cause"), now["signatures"][0]), (stored.pop("blame"), now["blame"]), (stored, now)):
        assert {key: new[key] for key in old} == old
    assert finding.cause.startswith("inductor-values-")


def test_a_comparison_keeps_every_field():
    stored = json.loads((PINNED / "comparison.json").read_text())
    comparison = Comparison.from_json(stored)
    assert [(change.kind, change.case) for change in comparison.regressions] == [("broken", "a")]
    assert {key: comparison.to_json()[key] for key in stored} == stored


def test_a_capture_keeps_its_ids_counts_and_values():
    traces = load([str(PINNED / "capture")])
    cases = {case.id: case for case in traces.cases}
    assert not traces.problems and cases.keys() == {"4557f598dd886798", "6d569c5f69e550df", "7f3423e725ac5377"}
    assert all(case.models == {"tiny": 1} for case in cases.values())
    ((_, spec),) = cases["4557f598dd886798"].program.inputs
    assert read_values(spec) == ("f32", struct.pack("<3f", 1, -2, 3))


def test_a_file_of_known_issues_is_read():
    (issue,) = load_known([PINNED / "known.toml"], bundled=False)
    assert (issue.id, issue.ops, issue.dtypes) == ("amin-of-bytes", ("aten.amin",), ("u8",))
    assert issue.affects("inductor", {"inductor": {"torch": "2.13.0"}})
