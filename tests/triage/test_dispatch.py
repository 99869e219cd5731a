"""Which failures a second triage takes up."""

from stored_runs import result, store

from difftest.results.blame import Blame
from difftest.triage.dispatch import Triage
from difftest.triage.findings import Finding
from difftest.triage.grouping import failures, unreduced


def test_a_finding_is_not_made_again_once_a_known_issue_labels_its_case(tmp_path):
    run = store(tmp_path, [result(name, "mismatch", known="neg") for name in "ab"])
    first, other = failures(run.cases, run.results)
    finding = Finding("neg", "inductor", "mismatch", "", "", Blame(), ["a"], signatures=[unreduced(first)])
    assert Triage(tmp_path, [finding], [first, other]).pending == [other]
