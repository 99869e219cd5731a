"""CSV and TSV, with commas, semicolons or tabs."""

import csv
import itertools
from collections.abc import Iterator

from difftest.program import ParseError
from difftest.program.literals import MAX_LINE, line_too_long
from difftest.sources.columns import is_header, positions, to_row
from difftest.sources.content import plain_delimiters
from difftest.sources.entries import Entry

_DELIMITERS = (",", "\t", ";")
_LONGEST_HEADER = 10_000


def header_delimiter(line: str) -> str | None:
    """The delimiter with which the line is a header, if there is one."""
    if len(line) > _LONGEST_HEADER or "arg" not in line.lower():
        return None
    return next((delimiter for delimiter in _DELIMITERS if is_header(_split(line, delimiter))), None)


def read_delimited(lines: list[str]) -> Iterator[Entry]:
    if csv.field_size_limit() < MAX_LINE:
        csv.field_size_limit(MAX_LINE)
    delimiter = ""
    columns: dict[str, int] = {}
    for number, record in _records(lines):
        if len(record) > MAX_LINE:
            yield number, line_too_long(record)
        elif found := header_delimiter(record):  # files that were joined bring a header each
            delimiter, columns = found, positions(_split(record, found))
        elif not delimiter:
            if "((" in record:
                yield number, ParseError("this row comes before the header")
        elif record.count('"') % 2:
            yield number, ParseError("a quoted cell is not closed: is the line cut short?")
        else:
            cells = _split(record, delimiter)
            if any(cell.strip() for cell in cells):
                if delimiter == ",":
                    _join_unquoted(cells, columns["args"])
                yield number, to_row({role: cells[at] for role, at in columns.items() if at < len(cells)})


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
            if not line.strip() or (line.lstrip().startswith("#") and not header_delimiter(line)):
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


def _join_unquoted(cells: list[str], at: int) -> None:
    """Args typed without quotes fall apart at their commas. Their brackets say where they end."""
    depths = itertools.accumulate(cell.count("(") - cell.count(")") for cell in cells[at:])
    width = next((index for index, depth in enumerate(depths, 1) if depth <= 0), 1)
    if width > 1:
        cells[at : at + width] = [",".join(cells[at : at + width])]
