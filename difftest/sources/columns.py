"""The columns of a table of traces, whichever format holds it."""

import functools
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from difftest.program import ParseError
from difftest.program.literals import quote
from difftest.sources.entries import Row, Unreadable

EXPECTED = "the columns 'operator name' (or 'op_name') and 'args'"

_ROLES = {
    "op": ("operatorname", "opname", "operator", "op"),
    "args": ("args", "arguments"),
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


def to_row(cells: Mapping[str, Any]) -> Row | ParseError:
    """A row from its cells by role."""
    try:
        op, args = _text(cells.get("op"), "operator name"), _text(cells.get("args"), "args")
        calls = parse_count(cells.get("count"))
        return Row(op, args, _models(cells.get("model")), 0 if _flag(cells.get("synthetic")) else calls)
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
