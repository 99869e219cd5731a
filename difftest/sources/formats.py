"""Choosing a reader by a file's content. Its name plays no part."""

import re
from collections.abc import Iterator

from difftest.program import parse_programs
from difftest.program.literals import MAX_LINE, line_too_long
from difftest.sources.captured import is_captured, with_counts
from difftest.sources.columns import EXPECTED, role
from difftest.sources.content import PARQUET_MAGIC, decode, plain_punctuation
from difftest.sources.delimited import header_delimiter, read_delimited
from difftest.sources.entries import Entry, Unreadable
from difftest.sources.logs import is_log_line, read_log
from difftest.sources.markdown import read_markdown, starts_table
from difftest.sources.records import is_json_line, read_json, read_parquet
from difftest.sources.viewer import is_viewer_line, read_viewer

_LINES_TO_DECIDE = 1000
_STATEMENT = re.compile(r"(?:[\w, ()]++=\s*+(?:T|\w++\.[\w.]++)|(?:aten|torch)\.[\w.]++)\s*+\(")
_PROGRAM_HEADER = re.compile(r"(?:program|format)\s*+:", re.IGNORECASE)


def read_entries(data: bytes, model: str | None) -> Iterator[Entry]:
    """What the file holds. `model` is the model that it records, should it be an operator log."""
    if data.startswith(PARQUET_MAGIC):
        return read_parquet(data)
    lines = decode(data).split("\n")
    captured = is_captured(lines)
    head = []
    for line in map(str.strip, lines):
        if line and (not line.startswith(("#", "//")) or header_delimiter(line)):
            head.append(line)
        if len(head) == _LINES_TO_DECIDE:
            break
    if not head:
        raise Unreadable("it is empty")
    if is_json_line(head[0]):
        return read_json(lines)
    # The first line that only one format would hold decides, so that titles above it do no harm.
    for at, line in enumerate(head):
        if len(line) > MAX_LINE:
            continue
        if is_log_line(line):
            return read_log(lines, model)
        if _STATEMENT.match(line):
            return with_counts(_read_programs(lines), lines) if captured else _read_programs(lines)
        if header_delimiter(line):
            return read_delimited(lines)
        if starts_table(head[at : at + 3]):
            return read_markdown(lines)
        if is_viewer_line(line):
            return read_viewer(lines)
    if _PROGRAM_HEADER.match(head[0]):
        return _read_programs(lines)
    if any(line.startswith('{"') for line in head[1:3]):  # JSON Lines whose first row is damaged
        return read_json(lines)
    names = re.split("[,;\t]", head[0][:1000])
    if {"op", "args"} & set(map(role, names)):
        raise Unreadable(f"it lacks {EXPECTED}; it has {', '.join(map(repr, names[:20]))}")
    if len(longest := max(head, key=len)) > MAX_LINE:
        raise Unreadable(line_too_long(longest).cause)
    raise Unreadable(
        "its format is not recognised: expected an operator log, a .prog file, text from the dataset's viewer, "
        f"or CSV, TSV, Markdown, JSON or Parquet with {EXPECTED}"
    )


def _read_programs(lines: list[str]) -> Iterator[Entry]:
    plain = (line if _PROGRAM_HEADER.match(line.lstrip()) else plain_punctuation(line) for line in lines)
    return parse_programs("\n".join(plain))
