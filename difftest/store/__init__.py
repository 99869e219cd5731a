"""A run's folder: results in SQLite, and their export. Nothing here imports torch."""

from difftest.store.database import RunStore, StoredRun, read_run
from difftest.store.export import write_results
from difftest.store.merging import merge

__all__ = ["RunStore", "StoredRun", "merge", "read_run", "write_results"]
