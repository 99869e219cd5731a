"""Markdown tables. Unlike text from the viewer, they keep their empty cells."""

import re
from collections.abc import Iterator, Sequence

from difftest.program import ParseError
from difftest.program.literals import MAX_LINE, line_too_long
from difftest.sources.columns import Header, is_header
from difftest.sources.entries import COMMENTED_OUT, Entry, holds_args

_BAR = re.compile(r"(?<!\\)\|")
_RULE = re.compile(r"[|: \t]*+-[-|: \t]*+")


def plain(cell: str) -> str:
    """Without the marks of code or bold text around it."""
    cell = cell.strip()
    for mark in ("**", "``", "`"):
        if len(cell) > 2 * len(mark) and cell.startswith(mark) and cell.endswith(mark):
            cell = cell[len(mark) : -len(mark)].strip()
    return cell


def starts_table(lines: Sequence[str]) -> bool:
    """Whether these three lines are a header, its rule and a whole row."""
    if len(lines) < 3 or not _RULE.fullmatch(lines[1]):
        return False
    return is_header(_cells(lines[0])) and len(_cells(lines[2])) > 1 and holds_args(lines[2])


def read_markdown(lines: list[str]) -> Iterator[Entry]:
    header: Header | None = None
    filled = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    for (number, line), (_, below) in zip(filled, [*filled[1:], (0, "")], strict=True):
        if len(line) > MAX_LINE:
            yield number, line_too_long(line)
        elif _RULE.fullmatch(line):
            continue
        elif is_header(cells := _cells(line)):
            header = Header(cells)
        elif "|" in below and _RULE.fullmatch(below) and not holds_args(line):  # a table of something else
            header = None
        elif line.startswith(("<!--", "#|", "# |")):
            if holds_args(line):
                yield number, COMMENTED_OUT
        elif header and len(cells) > 1:
            if any(cells):
                yield from header.read(number, cells)
        elif holds_args(line):
            yield number, ParseError("this row is not in a table of traces")


def _cells(line: str) -> list[str]:
    cells = _BAR.split(line.removeprefix("|"))
    return [plain(cell).replace("\\|", "|") for cell in cells]
