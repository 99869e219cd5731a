import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from difftest.errors import UsageError
from difftest.results import CaseRecord, Result
from difftest.store import RunStore, merge, read_run


def stored(folder, case="a", seed=0, **fields):
    identity = {"backends": ["eager"], "versions": {"eager": {"torch": "1"}}, "seed": seed, "cases": case}
    with closing(RunStore(folder)) as store:
        store.begin(identity | {"values": ["normal"], "timing": True}, {}, [CaseRecord(case, "", ["aten.neg.default"])])
        store.add([Result(case, "eager", "normal", "match", **fields)], {(case, "eager"): "code"})
    return read_run(folder)


def test_what_is_stored_is_read_back_and_exported_as_strict_json(tmp_path):
    reason = "'); DROP TABLE results; -- \u2028\udc80"
    run = stored(tmp_path / "odd ?#% name", reason=reason, max_rel=float("inf"))
    assert (run.results[0].reason, run.code) == (reason, {("a", "eager"): "code"})
    (line,) = (tmp_path / "odd ?#% name" / "results.jsonl").read_text().splitlines()
    assert json.loads(line)["max_rel"] is None


def test_runs_merge_unless_they_differ_in_what_decides_results(tmp_path):
    first, second = stored(tmp_path / "1", "a"), stored(tmp_path / "2", "b")
    assert [result.case for result in merge([first, second, first]).results] == ["a", "b"]
    with pytest.raises(UsageError, match=r"seed \(0, then 1\)"):
        merge([first, stored(tmp_path / "3", "c", seed=1)])


def test_one_folder_has_one_writer(tmp_path):
    with closing(RunStore(tmp_path)), pytest.raises(UsageError, match="another difftest"):
        RunStore(tmp_path)


def test_a_newer_or_damaged_store_is_refused_and_left_alone(tmp_path):
    stored(tmp_path)
    path = tmp_path / "run.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 99")
    for content, words in ((path.read_bytes(), "format 99"), (b"not a database" * 99, "not a database")):
        path.write_bytes(content)
        for opener in (read_run, RunStore):
            with pytest.raises(UsageError, match=words):
                opener(tmp_path)
        assert path.read_bytes() == content


def test_a_run_of_format_1_opens_whole(cli, tmp_path):
    """The folder was written by the first release. It is never regenerated."""
    kept = Path(__file__).parent / "format-1"
    with closing(sqlite3.connect(tmp_path / "run.sqlite")) as connection:
        connection.executescript((kept / "run.sql").read_text())
    now = cli("report", tmp_path, out=tmp_path).results
    then = [json.loads(line) for line in (kept / "results.jsonl").read_text().splitlines()]
    assert len(now) == len(then) > 0
    assert all(old.items() <= new.items() for old, new in zip(then, now, strict=True))
