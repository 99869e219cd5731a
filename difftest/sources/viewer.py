"""Text copied from the dataset's web viewer: a cell on each line or a row on each line, amid the page's own text."""

import re
from collections.abc import Iterator

from difftest.program import ParseError
from difftest.program.literals import MAX_LINE, line_too_long, quote
from difftest.sources.columns import is_header, positions, to_row
from difftest.sources.entries import COMMENTED_OUT, Entry, Remark, holds_args
from difftest.sources.markdown import plain

_DEFAULT_COLUMNS = {"op": 0, "model": 1, "args": 2}
_OPERATOR = re.compile(r"(?:aten(?:\.|::)|torch\.ops\.)[\w.]*+")
_ARGS = re.compile(r"\(\s*+(?:[(\[]|T\()")
_RULE = re.compile(r"[-|: ]++")
# What the page prints under each column's name: its type, and the range or number of its values.
_COLUMN_NOTE = re.compile(r"(?:string(?:classes|lengths)?|u?int\d++|float\d++|bool|null|list\w*+|[\d.]++[kMB]?)\b.*")
_COLUMN_NOTE_END = ("value", "values", "class", "classes")


def is_viewer_line(line: str) -> bool:
    return any(_OPERATOR.fullmatch(cell) for cell in _cells(line))


def read_viewer(lines: list[str]) -> Iterator[Entry]:
    cells: list[tuple[int, str]] = []
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE:
            yield number, line_too_long(line)
        elif not _is_comment(line, cells[-1][1] if cells else ""):
            cells += [(number, cell) for cell in _cells(line)]
        elif holds_args(line):
            yield number, COMMENTED_OUT
    texts = [text for _, text in cells]
    first = next((at for at, text in enumerate(texts) if _OPERATOR.fullmatch(text)), 0)
    columns = _columns(texts[:first])
    gap = columns["args"] - columns["op"]
    taken = -1  # the last cell that belongs to a row
    read: set[int] = set()
    for at, (number, text) in enumerate(cells):
        if at <= taken:
            continue
        if _OPERATOR.fullmatch(text):
            following = texts[at + 1 : at + 1 + gap]
            ends = next((n for n, cell in enumerate(following, 1) if _ARGS.match(cell) or _OPERATOR.fullmatch(cell)), 0)
            if not ends or not _ARGS.match(following[ends - 1]):
                yield number, ParseError(f"{text} has no args after it, such as ((T([2, 3], f16),), {{}})")
                continue
            taken = at + ends
            shift = at - columns["op"]
            found = {role: texts[n + shift] for role, n in columns.items() if 0 <= n + shift < len(texts)}
            if ends == gap and not _OPERATOR.fullmatch(found.get("model", "")):
                read.update(n + shift for n in columns.values())
                yield cells[taken][0], to_row(found)
            elif columns is _DEFAULT_COLUMNS:  # an empty cell leaves no trace in copied text
                read.update((at, taken))
                yield cells[taken][0], to_row({"op": text, "args": texts[taken]})
            else:
                yield number, ParseError("the row's cells do not line up with the columns named above the table")
        elif _ARGS.match(text):
            # The operator is not ATen's, or is missing: parsing the cell in its place says which.
            yield number, to_row({"op": texts[at - gap] if at - gap > taken else None, "args": text})
            taken = at
    # The page's own text lies above and below the rows.
    numbers = [cells[at][0] for at in read if 0 <= at < len(cells)]
    top, bottom = min(numbers, default=0), max(numbers, default=0)
    if left := [cell for at, cell in enumerate(cells) if top <= cell[0] <= bottom and at not in read]:
        more = f" and {len(left) - 1:,} more" if len(left) > 1 else ""
        yield left[0][0], Remark(f"not read, among the rows: {quote(left[0][1])}{more}")


def _is_comment(line: str, cell_before: str) -> bool:
    """A model's name may start with '#' too: below its operator, or before it on the line."""
    if not line.lstrip().startswith("#"):
        return False
    if holds_args(line):
        return not is_viewer_line(line)
    return not _OPERATOR.fullmatch(cell_before)


def _cells(line: str) -> list[str]:
    cells = (plain(cell) for cell in re.split(r"[|\t]", line))
    return [cell for cell in cells if cell and not _RULE.fullmatch(cell)]


def _columns(heading: list[str]) -> dict[str, int]:
    """The columns that the text above the first row names; those of the table of models if it names none."""
    names = [text for text in heading if not _COLUMN_NOTE.fullmatch(text) and text not in _COLUMN_NOTE_END]
    columns = positions(dict.fromkeys(names)) if is_header(names) else _DEFAULT_COLUMNS
    # Stray text among the names would shift the columns, so the usual table's are not counted from it.
    usual = list(columns) == list(_DEFAULT_COLUMNS)
    return _DEFAULT_COLUMNS if usual or columns["op"] > columns["args"] else columns
