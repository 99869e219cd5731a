"""Which failures a second triage takes up."""

from dataclasses import asdict

from stored_runs import result, store

from difftest.triage.dispatch import Triage
from difftest.triage.findings import Finding
from difftest.triage.grouping import Cause, failures


def test_a_finding_is_not_made_again_once_a_known_issue_labels_its_case(tmp_path):
    first, other = failures(store(tmp_path, [result(name, "mismatch", known="neg") for name in "ab"]))
    finding = Finding("neg", "inductor", "mismatch", "", "", {}, ["a"], cause=asdict(Cause.unreduced(first)))
    assert Triage(tmp_path, [finding], [first, other]).pending == [other]
