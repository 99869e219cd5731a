"""The columns of a table of traces, whichever format holds it."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from difftest.program import ParseError
from difftest.program.literals import quote
from difftest.sources.entries import Entry, Remark, Row, Unreadable

EXPECTED = "the columns 'operator name' (or 'op_name') and 'args'"

_ROLES = {
    "op": ("operatorname", "opname", "operator", "op"),
    "args": ("args", "arguments"),
    "kwargs": ("kwargs", "kwarg", "kw", "keywords", "keywordargs", "keywordarguments"),
    "model": ("usedinmodel", "usedinmodels", "model", "models", "modelname"),
    "count": ("count", "cnt"),
    "synthetic": ("issynthetic", "synthetic"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "": False}
_WHOLE = re.compile(r"\+?(\d{1,18})(?:[.,](?:0{1,2}|0{4,18}))?", re.ASCII)
_SCIENTIFIC = re.compile(r"\d(?:\.\d{1,18})?[eE]\+?[01]?\d", re.ASCII)
# "1.000" is left out: it is one in some locales and a thousand in others.
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[, '_]\d{3}){1,5}", re.ASCII)


def role(name: object) -> str | None:
    """What a column of this name holds, whatever its case, spacing and punctuation."""
    return _role(name) if isinstance(name, str) and len(name) <= 64 else None


@functools.lru_cache(maxsize=1024)
def _role(name: str) -> str | None:
    return _ROLE_OF.get(re.sub(r"[\W_]", "", name.lower()))


def is_header(names: Iterable[object]) -> bool:
    return {"op", "args"} <= {role(name) for name in names}


def positions(names: Iterable[object]) -> dict[str, int]:
    """Where each known column is."""
    found: dict[str, int] = {}
    for index, name in enumerate(names):
        if (known := role(name)) and found.setdefault(known, index) != index:
            raise Unreadable(f"columns {found[known] + 1} and {index + 1} both hold the {known}: remove or rename one")
    return found


def unread(names: Iterable[str]) -> Iterator[Remark]:
    if listed := list(names):
        more = f" and {len(listed) - 20:,} more" if len(listed) > 20 else ""
        yield Remark(f"not read: the column{'s' * (len(listed) > 1)} {', '.join(listed[:20])}{more}")


class Header:
    """The names above a table's rows."""

    def __init__(self, names: Sequence[object]) -> None:
        self.positions = positions(names)
        self.size = len(names)
        labels = [str(name).strip() for name in names]
        # Spreadsheets pad a header with empty cells, which name no column.
        self._width = max(at for at, label in enumerate(labels, 1) if label)
        self._unknown = {
            at: quote(label) if label else f"number {at + 1}"
            for at, label in enumerate(labels[: self._width])
            if at not in self.positions.values()
        }

    def read(self, line: int, cells: Sequence[Any]) -> Iterator[Entry]:
        """A row, and a remark on the unknown columns in which it is the first to hold something."""
        if surplus := [cell for cell in cells[self._width :] if not _is_blank(cell)]:
            cause = f"the cell {quote(str(surplus[0]))} is beyond the header's {self._width} columns"
            yield line, ParseError(f"{cause}: is a delimiter inside a cell not quoted, or a column not named?")
            return
        if filled := [at for at in self._unknown if at < len(cells) and not _is_blank(cells[at])]:
            yield from ((line, remark) for remark in unread(map(self._unknown.pop, filled)))
        yield line, to_row({known: cells[at] for known, at in self.positions.items() if at < len(cells)})


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def to_row(cells: Mapping[str, Any]) -> Row | ParseError:
    """A row from its cells by role."""
    try:
        op, args = _text(cells.get("op"), "operator name"), _text(cells.get("args"), "args")
        calls = parse_count(cells.get("count"))
        calls = 0 if _flag(cells.get("synthetic")) else calls
        return Row(op, args, _models(cells.get("model")), calls, _keywords(cells.get("kwargs")))
    except ParseError as error:
        return ParseError(error.cause)


def parse_count(value: Any) -> int:
    text = "" if value is None else str(value).strip()
    if not text:
        return 1
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    if _SCIENTIFIC.fullmatch(text) and (number := Decimal(text)) == int(number):
        return int(number)
    if _GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", text))
    raise ParseError(f"the count {quote(text)} is not a plain whole number, 0 or more")


def _text(value: Any, what: str) -> str:
    if value is not None and not isinstance(value, str):
        raise ParseError(f"the {what} must be text, not {type(value).__name__}")
    if value is None or not value.strip():
        raise ParseError(f"the row has no {what}")
    return _encodable(value.strip())


def _keywords(value: Any) -> str:
    if _is_blank(value):
        return ""
    try:
        return _text(repr(value) if isinstance(value, dict) else value, "kwargs")
    except RecursionError:
        raise ParseError("the kwargs nest too deeply") from None


def _models(value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, list) else [value]
    if any(isinstance(name, list | dict | bytes) for name in names):
        raise ParseError("the model must be a name or a list of names")
    texts = (_encodable(str(name).strip()) for name in names if name is not None)
    return tuple(dict.fromkeys(filter(None, texts)))


def _encodable(text: str) -> str:
    """JSON can spell half a surrogate pair, which no terminal or database takes."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _flag(value: Any) -> bool:
    text = "" if value is None else str(value).strip().lower()
    if text not in _FLAGS:
        raise ParseError(f"is_synthetic must be true or false, not {quote(text)}")
    return _FLAGS[text]
