"""Formats whose rows are records with named fields: JSON, JSON Lines and Parquet."""

import json
import re
from collections.abc import Iterator
from typing import Any

from difftest.program import ParseError
from difftest.program.literals import MAX_LINE, line_too_long, quote
from difftest.sources import content
from difftest.sources.columns import EXPECTED, Header, is_header, positions, role, to_row, unread
from difftest.sources.entries import COMMENTED_OUT, Entry, Remark, Unreadable, holds_args

_WRAPPERS = ("rows", "data", "records", "traces")
_KEY_OR_NEWLINE = re.compile(r'\n|"([^"\n]{1,64}+)"[ \t]*+:')
_JSON_START = re.compile(r'\{\s*+(?:["\'\u201c\u201d}]|$)|\[\s*+(?:[{\]]|$)')


def is_json_line(line: str) -> bool:
    return _JSON_START.match(line) is not None


def read_json(lines: list[str]) -> Iterator[Entry]:
    comments = {n for n, line in enumerate(lines, 1) if line.lstrip().startswith(("#", "//"))}
    yield from ((n, COMMENTED_OUT) for n in sorted(comments) if holds_args(lines[n - 1]))
    lines = ["" if n in comments else content.plain_delimiters(line) for n, line in enumerate(lines, 1)]
    text = "\n".join(lines)
    try:
        document = _loads(text)
    except ParseError as error:
        first, *rest = filter(None, map(str.strip, lines))
        if not rest or first == "{" or first.startswith("["):
            raise Unreadable(str(error)) from None
        yield from _json_lines(lines)
        return
    records, others = _records(document)
    if others:
        yield 1, Remark(f"not read: {', '.join(map(quote, others[:20]))}, beside the rows")
    numbers = _operator_lines(text)
    if len(numbers) != len(records):  # the rows have no lines of their own, so they are counted instead
        numbers = list(range(1, len(records) + 1))
    for number, record in zip(numbers, records, strict=True):
        yield from _row(number, record)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The json module would keep the last of two equal keys."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value and found[key] is not value:
            raise ParseError(f"an object in the JSON has two values for {quote(key)}")
    return found


def _loads(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object)
    except ParseError:
        raise
    except json.JSONDecodeError as error:
        raise ParseError(
            f"invalid JSON at column {error.colno}: {error.msg.removesuffix(' at')}", error.lineno
        ) from None
    except RecursionError:
        raise ParseError("the JSON nests too deeply") from None
    except ValueError:
        raise ParseError("a number in the JSON has too many digits") from None


def _json_lines(lines: list[str]) -> Iterator[Entry]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE:
            yield number, line_too_long(line)
        elif line.strip():
            try:
                yield from _row(number, _loads(line.rstrip().removesuffix(",")))
            except ParseError as error:
                yield number, ParseError(error.cause)


def _records(document: Any) -> tuple[list[Any], list[str]]:
    """The rows of a list, of an object that wraps one, or of pandas' layouts; and the keys beside them."""
    if isinstance(document, list):
        return document, []
    if is_header(document):
        return _by_column(document)
    keys = [key for key in _WRAPPERS if isinstance(document.get(key), list)]
    if not keys:
        raise Unreadable(f"the JSON holds no list of rows with {EXPECTED}")
    names = document.get("columns")
    if "data" in keys and isinstance(names, list) and is_header(names):
        rows = [(tuple(map(str, names)), row) if isinstance(row, list) else row for row in document["data"]]
        return rows, [key for key in document if key not in ("columns", "data")]
    return document[keys[0]], [key for key in document if key != keys[0]]


def _by_column(document: dict[str, Any]) -> tuple[list[Any], list[str]]:
    known = {name: column for name, column in document.items() if role(name)}
    if all(isinstance(column, list) for column in known.values()):
        if len({len(column) for column in known.values()}) > 1:
            lengths = ", ".join(f"{quote(name)} has {len(column):,}" for name, column in known.items())
            raise Unreadable(f"its columns differ in length: {lengths}")
        known = {name: dict(enumerate(column)) for name, column in known.items()}
    if not all(isinstance(column, dict) for column in known.values()):
        return [document], []
    keys = dict.fromkeys(key for column in known.values() for key in column)
    rows = [{name: column.get(key) for name, column in known.items()} for key in keys]
    return rows, [name for name in document if name not in known]


def _operator_lines(text: str) -> list[int]:
    """The line of each key that names an operator. The json module keeps no positions."""
    numbers, line = [], 1
    for match in _KEY_OR_NEWLINE.finditer(text):
        if match[1] is None:
            line += 1
        elif role(match[1]) == "op":
            numbers.append(line)
    return numbers


def _row(number: int, record: Any) -> Iterator[Entry]:
    """`record` is an object, or a tuple of the names and a list of the cells."""
    if isinstance(record, dict) and isinstance(record.get("row"), dict) and not is_header(record):
        record = record["row"]  # as the hub's rows API wraps them
    names, cells = (tuple(record), list(record.values())) if isinstance(record, dict) else ((), [])
    names, cells = record if isinstance(record, tuple) else (names, cells)
    if not is_header(names):
        yield number, ParseError(f"a row must be an object with {EXPECTED}")
        return
    try:
        yield from Header(names).read(number, cells)
    except Unreadable as error:
        yield number, ParseError(str(error))


def read_parquet(data: bytes) -> Iterator[Entry]:
    """A Parquet file's rows, numbered from 1."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise Unreadable("reading Parquet needs pyarrow: pip install pyarrow") from None
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        names = file.schema_arrow.names
        if not is_header(names):
            raise Unreadable(f"it lacks {EXPECTED}; it has {', '.join(map(repr, names[:20]))}")
        columns = {known: names[at] for known, at in positions(names).items()}
        yield from ((1, remark) for remark in unread(quote(name) for name in names if not role(name)))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > content.MAX_FILE_BYTES:
            raise content.TooLarge
        number = size = 0
        # Batches are small because a dictionary page can make each of their rows as large as the file.
        for batch in file.iter_batches(batch_size=64, columns=list(columns.values()), use_threads=False):
            size += batch.nbytes
            if size > content.MAX_FILE_BYTES:
                raise content.TooLarge
            for record in batch.to_pylist():
                number += 1
                yield number, to_row({known: record[name] for known, name in columns.items()})
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Unreadable(f"the Parquet data is damaged or cut short ({' '.join(str(error).split())})") from None
