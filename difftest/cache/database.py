"""The SQLite file of the result cache, which any number of runs may share. No fault in it ever fails a run."""

import json
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

FORMAT_VERSION = 2
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, used REAL NOT NULL, value BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS entries_by_use ON entries (used);
"""
_PATIENCE = 10.0
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _packed(key: str, value: Any) -> bytes:
    return zlib.compress(json.dumps([key, value]).encode())


def _unpacked(key: str, packed: bytes) -> Any:
    """None if it is damaged, which zlib's checksum shows, or is another key's."""
    try:
        found, value = json.loads(zlib.decompress(packed))
    except (zlib.error, ValueError, TypeError):
        return None
    return value if found == key else None


def cache_files(folder: Path) -> list[Path]:
    """Those of every format."""
    return sorted(folder.glob("results-*.sqlite*"))


class Cache:
    def __init__(self, folder: Path) -> None:
        self.path = folder / f"results-{FORMAT_VERSION}.sqlite"
        self.problem: str | None = None
        """Why nothing more is written."""
        self._mutex = threading.Lock()
        self._used: set[str] = set()
        self._db: sqlite3.Connection | None = None
        self._open()
        if self.problem and not self.path.exists():  # it was damaged, and is gone now
            self.problem = None
            self._open()

    def _open(self) -> None:
        with self._guarded():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # A write-ahead log would need shared memory, which a home folder on a network lacks.
            self._db = sqlite3.connect(self.path, timeout=_PATIENCE, isolation_level=None, check_same_thread=False)
            self._db.executescript(_SCHEMA)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._mutex:
            try:
                yield
            except (OSError, sqlite3.Error) as error:
                self.problem = self.problem or f"{self.path}: {getattr(error, 'strerror', None) or error}"
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code != sqlite3.SQLITE_READONLY and self._db is not None:
                    self._db.close()
                    self._db = None
                if code in _DAMAGED:
                    with suppress(OSError):
                        self.path.unlink()

    def _rows(self, query: str, *values: Any) -> list[Any]:
        with self._guarded():
            if self._db is not None:
                return self._db.execute(query, values).fetchall()
        return []

    def _writable(self) -> sqlite3.Connection | None:
        return None if self.problem else self._db

    def get(self, key: str) -> Any:
        rows = self._rows("SELECT value FROM entries WHERE key = ?", key)
        self._used.update([key] if rows else [])
        return _unpacked(key, rows[0][0]) if rows else None

    def put(self, entries: Mapping[str, Any]) -> None:
        rows = [(key, time.time(), _packed(key, value)) for key, value in entries.items()]
        with self._guarded():
            if rows and (db := self._writable()):
                db.execute("BEGIN IMMEDIATE")
                with db:
                    db.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)

    def trim(self, bound: int) -> None:
        """Note what this run used, then drop what was used longest ago until the file fits in `bound` bytes."""
        with self._guarded():
            if not (db := self._writable()):
                return
            now = time.time()
            db.execute("BEGIN IMMEDIATE")
            with db:
                db.executemany("UPDATE entries SET used = ? WHERE key = ?", [(now, key) for key in self._used])
            ages = "SELECT used FROM entries ORDER BY used"
            while self.path.stat().st_size > bound and (times := db.execute(ages).fetchall()):
                db.execute("DELETE FROM entries WHERE used <= ?", times[len(times) // 8])

    def close(self) -> None:
        with self._mutex:
            if self._db is not None:
                self._db.close()
                self._db = None
