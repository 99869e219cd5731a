"""The files of one model in a capture's folder."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from difftest.errors import UsageError
from difftest.sources import Case
from difftest.sources.captured import STAMP, format_chains, format_rows
from difftest.sources.values import serialise_values, values_beside


class Files:
    def __init__(self, folder: Path, model: str) -> None:
        self.folder = folder.absolute()  # the script may change its directory
        self.stem = re.sub(r"[^\w-]+", "-", model, flags=re.ASCII).strip("-")[:100] or "model"
        self._rows = self.folder / f"{self.stem}.rows.csv"
        self._chains = self.folder / f"{self.stem}.chains.prog"
        self._values = values_beside(self._rows)

    def check(self) -> None:
        """Raise `UsageError` now, and not after the script has run, if the files cannot be written."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
            for file, mark in ((self._rows, STAMP), (self._chains, STAMP), (self._values, '"difftest"')):
                if file.exists():
                    with file.open("rb") as stream:
                        if mark.encode() not in stream.read(100):
                            raise UsageError(f"{file} is not from a capture, and would be replaced: move it")
        except OSError as error:
            raise UsageError(f"cannot write to {self.folder}: {error.strerror or error}") from None

    def write(
        self, rows: Sequence[Case], chains: Sequence[Case], notes: Sequence[str], values: Mapping[str, bytes]
    ) -> None:
        """Replace an earlier capture of the model."""
        digests = {spec.data.digest for case in [*rows, *chains] for _, spec in case.program.inputs if spec.data}
        self.folder.mkdir(parents=True, exist_ok=True)
        _put(self._values, serialise_values({digest: values[digest] for digest in digests}) if digests else None)
        _put(self._rows, format_rows(rows, notes).encode() if rows else None)
        _put(self._chains, format_chains(chains).encode() if chains else None)


def _put(file: Path, content: bytes | None) -> None:
    if content is None:
        file.unlink(missing_ok=True)
        return
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
