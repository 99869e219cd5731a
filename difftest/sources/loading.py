"""From what `--traces` names to cases."""

import contextlib
import gc
import importlib.resources
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import IO

from difftest.errors import UsageError
from difftest.sources import hub
from difftest.sources.cases import Problem, Traces
from difftest.sources.content import TooLarge, read_bytes
from difftest.sources.entries import Unreadable
from difftest.sources.foreign import what_else
from difftest.sources.formats import read_entries
from difftest.sources.logs import model_name
from difftest.sources.merging import Collector
from difftest.sources.values import ValueFile

_MOST_REMARKS = 20
_BUNDLED_ENDINGS = (".csv", ".prog")
_NOT_TRACES = re.compile(
    r"\..*|.*\.safetensors|~\$.*|__(?:init__\.py|pycache__|MACOSX)|thumbs\.db|desktop\.ini"
    r"|(?:readme|licen[cs]e|copying|notice|changelog)(?:\.(?:md|rst|txt))?",
    re.IGNORECASE,
)


def load(sources: Sequence[str], *, seed: int = 0, ops: Sequence[str] = ()) -> Traces:
    """Read every source, or the bundled traces if there is none. `seed` and `ops` matter only to `opinfo`.

    A source that cannot be read at all raises UsageError. A bad row, or a bad file in a folder, is a Problem.
    Remarks are also logged as warnings.
    """
    loader = _Loader()
    for source in dict.fromkeys(sources or ["bundled"]):
        try:
            if source == "opinfo":
                from difftest.sources.opinfo import opinfo_cases

                for case in opinfo_cases(seed, ops):
                    loader.collector.add_case(case)
            else:
                with collection_paused():
                    loader.read(source)
        except (Unreadable, OSError) as error:
            raise UsageError(f"cannot read {'standard input' if source == '-' else source}: {_cause(error)}") from None
    traces = loader.collector.traces()
    hidden = len(traces.remarks) - _MOST_REMARKS
    for remark in [*traces.remarks[:_MOST_REMARKS], *[f"and {hidden:,} more such warnings"] * (hidden > 0)]:
        logging.getLogger(__name__).warning("warning: %s", remark)
    return traces


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Cases hold no cycles, so Python's collector would only walk them again and again as they pile up."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _cause(error: Exception) -> str:
    return error.strerror.lower() if isinstance(error, OSError) and error.strerror else str(error)


class _Loader:
    def __init__(self) -> None:
        self.collector = Collector()
        self._seen: set[str] = set()

    def read(self, source: str) -> None:
        if source == "bundled":
            self._bundled()
        elif source == "-":
            if sys.stdin is None or sys.stdin.isatty():
                raise Unreadable("nothing is piped to it")
            self._stream(sys.stdin.buffer, "<stdin>", None)
        elif source == "published" or source.startswith("hf://"):
            address = hub.PUBLISHED if source == "published" else source
            self._file(hub.download(address), address, PurePath())
        elif re.match(r"\w+://", source):
            raise Unreadable(
                "the only addresses read are hf://datasets/OWNER/NAME/FILE: download it, and give its path"
            )
        elif not source:
            raise UsageError("the name of a source of traces is empty")
        elif (path := Path(os.path.expanduser(source))).is_dir():
            self._folder(path)
        else:
            self._file(path, source, PurePath())

    def _bundled(self) -> None:
        for file in sorted(importlib.resources.files("difftest_traces").iterdir(), key=lambda file: file.name):
            if file.name.endswith(_BUNDLED_ENDINGS):
                with file.open("rb") as stream:
                    self._stream(stream, f"bundled/{file.name}", None)

    def _folder(self, root: Path) -> None:
        found = False
        for path in self._walk(root, set()):
            found = True
            try:
                if not path.is_file():
                    raise Unreadable("it is not a regular file, or a link to one")
                self._file(path, str(path), path.parent.relative_to(root))
            except (Unreadable, OSError) as error:
                self.collector.problems.append(Problem(_printable(str(path)), _cause(error)))
        if not found:
            raise Unreadable("the folder holds no trace files")

    def _walk(self, folder: Path, visited: set[str]) -> Iterator[Path]:
        """The files below a folder in a fixed order. Links are followed, each folder once."""
        visited.add(os.path.realpath(folder))
        for path in sorted(folder.iterdir()):
            if _NOT_TRACES.fullmatch(path.name):
                continue
            if not path.is_dir():
                yield path
            elif os.path.realpath(path) not in visited:
                try:
                    yield from self._walk(path, visited)
                except OSError as error:
                    self.collector.problems.append(Problem(_printable(str(path)), _cause(error)))

    def _file(self, path: Path, label: str, below: PurePath) -> None:
        # Links are not resolved: two names for one log are two models, as in the hub's cache.
        absolute = os.path.abspath(path)
        if absolute not in self._seen:
            self._seen.add(absolute)
            with path.open("rb") as stream:
                self._stream(
                    stream, _printable(label), _printable(model_name(PurePath(absolute), below)), ValueFile(path)
                )

    def _stream(self, stream: IO[bytes], label: str, model: str | None, values: ValueFile | None = None) -> None:
        problems, path, data = self.collector.problems, label if values else None, b""
        earlier = len(problems)
        try:
            data = read_bytes(stream)
            if not (entries := self.collector.add_entries(label, read_entries(data, model), values)):
                raise Unreadable("it holds no rows")
        except Unreadable as error:
            raise Unreadable(what_else(error.start if isinstance(error, TooLarge) else data, path) or error) from None
        if len(problems) - earlier == entries and (cause := what_else(data, path)):
            del problems[earlier:]
            raise Unreadable(cause)


def _printable(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which no terminal or database takes."""
    return name.encode(errors="backslashreplace").decode()
