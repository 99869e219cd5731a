"""CSV and TSV, with commas, semicolons or tabs."""

import csv
import itertools
import re
from collections.abc import Iterator

from difftest.program import ParseError
from difftest.program.literals import MAX_LINE, line_too_long
from difftest.sources.columns import Header, is_header
from difftest.sources.content import plain_delimiters
from difftest.sources.entries import COMMENTED_OUT, Entry, Remark, holds_args

_DELIMITERS = (",", "\t", ";")
_LONGEST_HEADER = 10_000
_SPLIT_COUNT = re.compile(r"\s*+\d{1,3},\d{3}\s*+")
_NOT_A_COMMENT = Remark("a line that starts with '#' fits the columns, and is read as a row: delete it to leave it out")


def header_delimiter(line: str) -> str | None:
    """The delimiter with which the line is a header, if there is one."""
    if len(line) > _LONGEST_HEADER or "arg" not in line.lower():
        return None
    return next((delimiter for delimiter in _DELIMITERS if is_header(_split(line, delimiter))), None)


def read_delimited(lines: list[str]) -> Iterator[Entry]:
    if csv.field_size_limit() < MAX_LINE:
        csv.field_size_limit(MAX_LINE)
    delimiter = ""
    header: Header | None = None
    for number, record in _records(lines):
        if len(record) > MAX_LINE:
            yield number, line_too_long(record)
        elif found := header_delimiter(record):  # files that were joined bring a header each
            delimiter, header = found, Header(_split(record, found))
        elif _starts_as_comment(record) and not (header and _is_row(record, delimiter, header)):
            if holds_args(record):
                yield number, COMMENTED_OUT
        elif header is None:
            if holds_args(record):
                yield number, ParseError("this row comes before the header")
        elif record.count('"') % 2:
            yield number, ParseError("a quoted cell is not closed: is the line cut short?")
        else:
            if _starts_as_comment(record):
                yield number, _NOT_A_COMMENT
            yield from _read_row(number, _split(record, delimiter), delimiter, header)


def _read_row(number: int, cells: list[str], delimiter: str, header: Header) -> Iterator[Entry]:
    if not any(cell.strip() for cell in cells):
        return
    if delimiter == ",":
        for role, at in header.positions.items():
            if role in ("args", "kwargs"):
                _join_unquoted(cells, at, "()" if role == "args" else "{}")
        # The surplus cell may be an empty one.
        if len(cells) > header.size and (at := header.positions.get("count", -1)) >= 0:
            count = ",".join(cells[at : at + 2])
            if _SPLIT_COUNT.fullmatch(count):
                cause = f"the row has {len(cells)} cells, and the header {header.size}"
                yield number, ParseError(f"{cause}: if the count is {count.strip()}, write it without the comma")
                return
    yield from header.read(number, cells)


def _starts_as_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def _is_row(line: str, delimiter: str, header: Header) -> bool:
    """Whether a line's '#' can be the start of its first cell, as in a model named '#1'."""
    if any(at == 0 and role != "model" for role, at in header.positions.items()):
        return False
    args = _split(line, delimiter)[header.positions["args"] :]
    return holds_args(line) and any(cell.lstrip().startswith("(") for cell in args)


def _split(record: str, delimiter: str) -> list[str]:
    record = plain_delimiters(record)
    if '"' not in record:
        return record.split(delimiter)
    return next(csv.reader([record], delimiter=delimiter, skipinitialspace=True), [])


def _records(lines: list[str]) -> Iterator[tuple[int, str]]:
    """Lines, joined while a quoted cell is open. A quote that is never closed does not swallow the next row."""
    parts: list[str] = []
    start = quotes = 0
    has_op = False
    for number, line in enumerate(lines, 1):
        names_op = "aten." in line or "aten::" in line
        if parts and ((names_op and has_op) or header_delimiter(line)):
            yield start, " ".join(parts)
            parts = []
        if not parts:
            if not line.strip():
                continue
            if _starts_as_comment(line):  # a lone quote in it opens no cell
                yield number, line
                continue
            start, quotes, has_op = number, 0, False
        parts.append(line)
        quotes += line.count('"')
        has_op |= names_op
        if quotes % 2 == 0:
            yield start, " ".join(parts)
            parts = []
    if parts:
        yield start, " ".join(parts)


def _join_unquoted(cells: list[str], at: int, brackets: str) -> None:
    """Args typed without quotes fall apart at their commas. Their brackets say where they end."""
    depths = itertools.accumulate(cell.count(brackets[0]) - cell.count(brackets[1]) for cell in cells[at:])
    width = next((index for index, depth in enumerate(depths, 1) if depth <= 0), 1)
    if width > 1:
        cells[at : at + width] = [",".join(cells[at : at + width])]
