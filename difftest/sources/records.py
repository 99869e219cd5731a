"""Formats whose rows are records with named fields: JSON, JSON Lines and Parquet."""

import json
import re
from collections.abc import Iterator
from typing import Any

from difftest.program import ParseError
from difftest.program.literals import MAX_LINE, line_too_long
from difftest.sources import content
from difftest.sources.columns import EXPECTED, is_header, positions, role, to_row
from difftest.sources.entries import Entry, Row, Unreadable

_KEY_OR_NEWLINE = re.compile(r'\n|"([^"\n]{1,64}+)"[ \t]*+:')
_JSON_START = re.compile(r'\{\s*+(?:["\'\u201c\u201d}]|$)|\[\s*+(?:[{\]]|$)')


def is_json_line(line: str) -> bool:
    return _JSON_START.match(line) is not None


def read_json(lines: list[str]) -> Iterator[Entry]:
    lines = ["" if line.lstrip().startswith(("#", "//")) else content.plain_delimiters(line) for line in lines]
    text = "\n".join(lines)
    try:
        document = _loads(text)
    except ParseError as error:
        first, *others = filter(None, map(str.strip, lines))
        if not others or first == "{" or first.startswith("["):
            raise Unreadable(str(error)) from None
        yield from _json_lines(lines)
        return
    records = _records(document)
    numbers = _operator_lines(text)
    if len(numbers) != len(records):  # the rows have no lines of their own, so they are counted instead
        numbers = list(range(1, len(records) + 1))
    yield from zip(numbers, map(_row, records), strict=True)


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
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
                yield number, _row(_loads(line.rstrip().removesuffix(",")))
            except ParseError as error:
                yield number, ParseError(error.cause)


def _records(document: Any) -> list[Any]:
    """The rows of a list, of an object that wraps one, or of the layouts that pandas writes."""
    if isinstance(document, list):
        return document
    if is_header(document):
        known = {name: column for name, column in document.items() if role(name)}
        if all(isinstance(column, list) for column in known.values()):
            known = {name: dict(enumerate(column)) for name, column in known.items()}
        if not all(isinstance(column, dict) for column in known.values()):
            return [document]
        keys = dict.fromkeys(key for column in known.values() for key in column)
        return [{name: column.get(key) for name, column in known.items()} for key in keys]
    names, data = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(data, list) and is_header(names):
        return [dict(zip(map(str, names), row, strict=False)) if isinstance(row, list) else row for row in data]
    for key in ("rows", "data", "records", "traces"):
        if isinstance(document.get(key), list):
            return list(document[key])
    raise Unreadable(f"the JSON holds no list of rows with {EXPECTED}")


def _operator_lines(text: str) -> list[int]:
    """The line of each key that names an operator. The json module keeps no positions."""
    numbers, line = [], 1
    for match in _KEY_OR_NEWLINE.finditer(text):
        if match[1] is None:
            line += 1
        elif role(match[1]) == "op":
            numbers.append(line)
    return numbers


def _row(record: Any) -> Row | ParseError:
    if isinstance(record, dict) and isinstance(record.get("row"), dict):  # as the hub's rows API wraps them
        record = record["row"]
    if not isinstance(record, dict) or not is_header(record):
        return ParseError(f"a row must be an object with {EXPECTED}")
    values = list(record.values())
    try:
        return to_row({known: values[at] for known, at in positions(record).items()})
    except Unreadable as error:
        return ParseError(str(error))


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
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > content.MAX_FILE_BYTES:
            raise content.too_large()
        number = size = 0
        # Batches are small because a dictionary page can make each of their rows as large as the file.
        for batch in file.iter_batches(batch_size=64, columns=list(columns.values()), use_threads=False):
            size += batch.nbytes
            if size > content.MAX_FILE_BYTES:
                raise content.too_large()
            for record in batch.to_pylist():
                number += 1
                yield number, to_row({known: record[name] for known, name in columns.items()})
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Unreadable(f"the Parquet data is damaged or cut short ({' '.join(str(error).split())})") from None
