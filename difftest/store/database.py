"""The SQLite file of a run."""

import json
import os
import sqlite3
import tempfile
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from difftest.errors import UsageError
from difftest.results import INTERNAL, VERDICTS, CaseRecord, KnownRecord, Result
from difftest.results.verdicts import LOST_NODES
from difftest.store.changes import Comparison
from difftest.store.compact import Listings, parse_results
from difftest.store.export import RESULTS_FILE, result_line, write_results
from difftest.store.identity import Identity
from difftest.store.locks import locked
from difftest.store.migrations import from_format_1

FORMAT_VERSION = 2
DATABASE_FILE = "run.sqlite"
# In the meta of a folder that `difftest report` made, until a run is resumed there.
_COPY = "copy"
# In the meta of a run with a user's code: a hash of each environment variable.
_VARIABLES = "variables"

_SCHEMA = f"""
BEGIN;
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE cases (id TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE results (case_id TEXT, backend TEXT, profile TEXT, record TEXT NOT NULL,
                      PRIMARY KEY (case_id, backend, profile));
CREATE TABLE code (case_id TEXT, backend TEXT, deflated BLOB NOT NULL, PRIMARY KEY (case_id, backend));
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


@dataclass
class StoredRun:
    meta: dict[str, Any]
    """`identity` has all that decides the results. The other keys describe the run."""
    cases: dict[str, CaseRecord]
    results: list[Result]
    code: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """Generated code by case and backend. For a wrong model its first wrong kernel, and for our fault a traceback."""
    considered: dict[str, CaseRecord] = field(default_factory=dict)
    """If `--fired` has left cases out: those and the others, in their order."""

    @property
    def identity(self) -> Identity:
        identity: Identity = self.meta["identity"]
        return identity

    @property
    def backends(self) -> list[str]:
        return list(self.identity["backends"])

    @property
    def versions(self) -> dict[str, dict[str, str]]:
        return dict(self.identity["versions"])

    @property
    def missing(self) -> int:
        """How many results the run has yet to produce."""
        return len(self.cases) * len(self.backends) * len(self.identity["values"]) - len(self.results)

    @property
    def fail_on(self) -> Sequence[str] | None:
        """The verdicts of `--fail-on`, if it was given."""
        return self.meta.get("fail on")

    @property
    def passes(self) -> dict[str, dict[str, bool]]:
        """For each backend that can tell, the passes that could fire, and whether each is the user's own."""
        return dict(self.meta.get("passes", {}))

    @property
    def passed_over(self) -> list[CaseRecord]:
        return [case for case in self.considered.values() if case.id not in self.cases]

    @property
    def notes(self) -> list[str]:
        """What a reader should know about how the run was put together."""
        return list(self.meta.get("notes", ()))

    @property
    def known(self) -> list[KnownRecord]:
        return [KnownRecord(**record) for record in self.meta.get("known", ())]

    @property
    def comparison(self) -> Comparison | None:
        """With the run's baseline, if it had one."""
        stored = self.meta.get("comparison")
        return Comparison.from_json(stored) if stored else None


def _check_version(connection: sqlite3.Connection, path: Path) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format {version}, and this difftest reads up to {FORMAT_VERSION}: upgrade it")
    return version


def _read(connection: sqlite3.Connection) -> StoredRun:
    meta = {key: json.loads(value) for key, value in connection.execute("SELECT key, value FROM meta")}
    cases = [CaseRecord(**json.loads(row)) for (row,) in connection.execute("SELECT record FROM cases ORDER BY rowid")]
    results = parse_results(row for (row,) in connection.execute("SELECT record FROM results ORDER BY rowid"))
    for result in results if connection.execute("PRAGMA user_version").fetchone() == (1,) else ():
        from_format_1(result)
    code = Listings(connection.execute("SELECT case_id, backend, deflated FROM code"))
    run = StoredRun(meta, {case.id: case for case in cases if case.passed_over is None}, results, code)
    run.considered = {case.id: case for case in cases} if len(cases) > len(run.cases) else {}
    if any(result.case not in run.cases or result.verdict not in VERDICTS for result in results):
        raise ValueError("a result is damaged")
    return run


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, ValueError, TypeError, zlib.error) as error:
        raise UsageError(f"{path} cannot be read: {error}") from None


def read_run(folder: Path) -> StoredRun:
    path = folder / DATABASE_FILE
    if not path.is_file():
        raise UsageError(f"{folder} is not a run's folder: it has no {DATABASE_FILE}")
    with _reading(path), closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as connection:
        _check_version(connection, path)
        run = _read(connection)
    if "identity" not in run.meta:
        raise UsageError(f"{path} holds no run: it was stopped before it began")
    return run


def holds_own_run(folder: Path) -> bool:
    """Whether the folder has results that are not just copies of other runs'."""
    return (folder / DATABASE_FILE).exists() and _COPY not in read_run(folder).meta


def write_copy(run: StoredRun, folder: Path) -> None:
    """Store a run that was read from elsewhere, in place of any earlier copy."""
    partial = folder / f".{DATABASE_FILE}.partial"
    tables: dict[str, Iterable[tuple[Any, ...]]] = {
        "meta VALUES (?, ?)": ((key, json.dumps(value)) for key, value in (run.meta | {_COPY: True}).items()),
        "cases VALUES (?, ?)": ((case.id, json.dumps(vars(case))) for case in (run.considered | run.cases).values()),
        "results VALUES (?, ?, ?, ?)": ((*result.key, json.dumps(vars(result))) for result in run.results),
        "code VALUES (?, ?, ?)": ((*key, zlib.compress(text.encode())) for key, text in run.code.items()),
    }
    with locked(folder):
        try:
            partial.unlink(missing_ok=True)
            with closing(sqlite3.connect(partial)) as connection, connection:
                connection.executescript(_SCHEMA)
                for table, rows in tables.items():
                    connection.executemany(f"INSERT INTO {table}", rows)
            partial.replace(folder / DATABASE_FILE)
        except (OSError, sqlite3.Error) as error:
            raise UsageError(f"cannot write a run to {folder}: {getattr(error, 'strerror', None) or error}") from None


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> list[str]:
    found = []
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            found += differences(before, after, f"{prefix}{key}.")
        elif before != after:
            found.append(f"{prefix}{key} ({json.dumps(before)}, then {json.dumps(after)})")
    return found


class RunStore:
    """A run that is being written. Each result is committed as it arrives, so killing the process loses none."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._mutex = threading.Lock()
        self._cases: dict[str, CaseRecord] = {}
        self._lock = locked(folder)
        path = folder / DATABASE_FILE
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            if not _check_version(self._db, path):
                self._db.executescript(_SCHEMA)
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        except (OSError, sqlite3.Error) as error:
            raise UsageError(f"cannot write a run to {folder}: {getattr(error, 'strerror', None) or error}") from None

    @staticmethod
    def check_writable(folder: Path) -> None:
        """Raise `UsageError` if a run could not be written there, and leave nothing behind."""
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise UsageError(f"cannot write a run to {folder}: {nearest}: {error.strerror}") from None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """One transaction. If the disk is full or the file is damaged, none of it is stored."""
        try:
            with self._mutex, self._db:
                yield
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or error
            raise UsageError(f"cannot write the run in {self.folder}: {cause}. What it holds can be resumed.") from None

    def begin(
        self,
        identity: Mapping[str, Any],
        about: Mapping[str, Any],
        cases: Iterable[CaseRecord],
        variables: Mapping[str, str] | None = None,
    ) -> StoredRun:
        """Start the run, or resume it if the folder holds the same one, with the same `variables`.

        Returns what was there, less the results that the machine's state or a fault of difftest cost.
        """
        with _reading(self.folder / DATABASE_FILE):
            stored = _read(self._db)
        if "identity" in stored.meta:
            then, now = stored.meta.get(_VARIABLES), variables or {}
            changed = [] if then is None else sorted({name for name, _ in then.items() ^ now.items()})
            found = differences(stored.meta["identity"], json.loads(json.dumps(identity)))
            if found := found or [f"the variable {name}" for name in changed]:
                raise UsageError(f"{self.folder} holds a run that differs in {'; '.join(found)}. Give another --out.")
        self._cases = stored.cases | {case.id: case for case in cases}
        lost = {result.key for result in stored.results if result.transient or result.kind in (INTERNAL, LOST_NODES)}
        stored.results = [result for result in stored.results if result.key not in lost]
        with self._writing():
            meta = {**about, "identity": identity, _VARIABLES: variables or {}}
            self._db.executemany(
                "INSERT OR IGNORE INTO meta VALUES (?, ?)", [(k, json.dumps(v)) for k, v in meta.items()]
            )
            self._db.execute("DELETE FROM meta WHERE key = ?", (_COPY,))
            self._db.executemany("DELETE FROM results WHERE case_id = ? AND backend = ? AND profile = ?", lost)
            records = ((case.id, json.dumps(vars(case))) for case in self._cases.values())
            self._db.executemany("INSERT OR IGNORE INTO cases VALUES (?, ?)", records)
        write_results(self.folder, stored.cases, stored.results)
        return stored

    def add_case(self, case: CaseRecord) -> None:
        with self._writing():
            self._cases[case.id] = case
            self._db.execute("INSERT INTO cases VALUES (?, ?)", (case.id, json.dumps(vars(case))))

    def pass_over(self, case: CaseRecord) -> None:
        """Store that `--fired` has left the case out."""
        with self._writing():
            self._db.execute("UPDATE cases SET record = ? WHERE id = ?", (json.dumps(vars(case)), case.id))

    def add(self, results: Sequence[Result], code: Mapping[tuple[str, str], str]) -> None:
        with self._writing():
            rows = [(*result.key, json.dumps(vars(result))) for result in results]
            self._db.executemany("INSERT INTO results VALUES (?, ?, ?, ?)", rows)
            texts = [(*key, zlib.compress(text.encode(errors="replace"))) for key, text in code.items()]
            self._db.executemany("INSERT OR REPLACE INTO code VALUES (?, ?, ?)", texts)
        with self._writing(), (self.folder / RESULTS_FILE).open("a", encoding="utf-8") as export:
            export.writelines(result_line(self._cases[result.case], result) for result in results)

    def annotate(self, results: Iterable[Result], meta: Mapping[str, Any]) -> None:
        """Store these results' labels of known issues, and replace these keys of the meta."""
        with self._writing():
            rows = ((json.dumps(vars(result)), *result.key) for result in results)
            update = "UPDATE results SET record = ? WHERE case_id = ? AND backend = ? AND profile = ?"
            self._db.executemany(update, rows)
            entries = [(key, json.dumps(value)) for key, value in meta.items()]
            self._db.executemany("INSERT OR REPLACE INTO meta VALUES (?, ?)", entries)

    def close(self) -> None:
        with self._mutex:
            # Without its write-ahead log, the file can be copied alone, and read where nothing can be written.
            with suppress(sqlite3.Error):
                self._db.execute("PRAGMA journal_mode = DELETE")
            self._db.close()
            self._lock.close()
