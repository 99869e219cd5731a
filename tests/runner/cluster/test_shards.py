from collections import Counter
from contextlib import closing

import pytest

from difftest.ci.compare import compare_runs
from difftest.cli.selection import Chosen, choose
from difftest.errors import UsageError
from difftest.results import CaseRecord, Result
from difftest.store import RunStore, merge, read_run
from difftest.store.shards import Shard
from difftest.triage.findings import Finding, read_findings, write_finding


@pytest.mark.parametrize(
    ("text", "words"),
    [("0/4", "0/4 is 1/4"), ("5/4", "from 1/4 to 4/4"), ("1/0", "I/N"), ("3", "I/N"), ("-1/2", "I/N")],
)
def test_a_shard_that_does_not_exist_is_refused(text, words):
    with pytest.raises(UsageError, match=words):
        Shard.parse(text)


def test_shards_split_the_cases_and_each_operator_evenly_in_any_order():
    cases = choose(None, None, None, None, None, validator=lambda programs: [None] * len(programs)).cases
    parts = [Chosen(cases, [], Shard(number, 7)).own_cases() for number in range(1, 8)]
    assert sorted(case.id for part in parts for case in part) == sorted(case.id for case in cases)
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
    counts = [Counter(tuple(call.op for call in case.program.calls) for case in part) for part in parts]
    assert all(max(c[ops] for c in counts) - min(c[ops] for c in counts) <= 1 for ops in set().union(*counts))
    assert Chosen(cases[::-1], [], Shard(3, 7)).own_cases() == parts[2][::-1]
    with pytest.raises(UsageError, match="a case for each shard"):
        Chosen(cases[:2], [], Shard(1, 3)).own_cases()


def shard(home, label, **changes):
    folder, case = home / str(len(list(home.iterdir()))), f"case{label[0]}"
    identity = {"backends": ["eager"], "versions": {"eager": {"torch": "1"}}, "values": ["normal"], "device": "cpu"}
    identity |= {"hardware": "Xeon", "numerics": {"instruction set": "AVX512"}, "threads": 2, "cases": "3 cases, a"}
    identity |= {"timing": False, "seed": 0, "dtype": None, "full-size": False, "options": {}}
    with closing(RunStore(folder)) as store:
        about = {"command": "difftest run", "started": "today", "invalid": []}
        store.begin(identity | {"shard": label} | changes, about, [CaseRecord(case, "", ["aten.neg.default"])])
        store.add([Result(case, "eager", "normal", "match")], {})
    return folder


def test_missing_and_duplicated_shards_are_pointed_out_and_can_be_made_up_for(cli, tmp_path):
    first, second, third, again = (shard(tmp_path, label) for label in ("1/3", "2/3", "3/3", "1/3"))
    out = tmp_path / "all"
    done = cli("report", first, again, third, "--out", out, out=out)
    assert done.status == 2 and len(done.results) == 2
    for text in (done.stderr, (out / "index.html").read_text(), (out / "summary.md").read_text()):
        assert "Missing shard: 2/3." in text and "Shard 1/3 is duplicated" in text
    done = cli("report", out, second, "--out", out, out=out)
    assert (done.status, done.stderr, len(done.results)) == (0, "", 3)
    assert "shard" not in read_run(out).meta["identity"]
    assert "a run of its own" in cli("report", first, second, "--out", third).stderr
    assert cli("report", first).status == 0


def test_the_findings_of_an_earlier_merger_are_kept_only_for_the_same_libraries(cli, tmp_path):
    old = [shard(tmp_path, label) for label in ("1/2", "2/2")]
    new = [shard(tmp_path, label, versions={"eager": {"torch": "2"}}) for label in ("1/2", "2/2")]
    out = tmp_path / "all"
    assert cli("report", *old, "--out", out).status == 0
    write_finding(out, Finding("neg", "eager", "mismatch", "a title", "a reason", {}, ["case1"]))
    assert cli("report", *old, "--out", out).status == 0 and len(read_findings(out)) == 1
    done = cli("report", *new, "--out", out)
    assert done.status == 2 and "versions.eager.torch" in done.stderr
    assert read_run(out).versions == {"eager": {"torch": "1"}}


def test_shards_of_unlike_machines_merge_with_a_note(tmp_path):
    other = {"hardware": "EPYC", "numerics": {"instruction set": "AVX2"}, "threads": 4}
    merged = merge([read_run(shard(tmp_path, "1/2")), read_run(shard(tmp_path, "2/2", **other))])
    assert all(words in " ".join(merged.notes) for words in ("EPYC + Xeon", "AVX2 + AVX512", "2 or 4 threads"))
    assert "different hardware" in compare_runs(merged, merged, "old", "new").caveats[0]


@pytest.mark.parametrize(
    ("label", "changes", "words"),
    [("2/3", {}, "3 shards of"), ("2/2", {"cases": "9 cases, b"}, "9 cases"), ("2/2", {"device": "cuda"}, "device")],
)
def test_shards_of_different_runs_do_not_merge(tmp_path, label, changes, words):
    with pytest.raises(UsageError, match=words):
        merge([read_run(shard(tmp_path, "1/2")), read_run(shard(tmp_path, label, **changes))])
