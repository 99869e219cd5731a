"""Reading TOML that people write, with errors that name the line."""

import difflib
import re
import tomllib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from difftest.errors import UsageError


class Invalid(Exception):
    """What is wrong with a table, and the key at fault if there is one."""

    def __init__(self, key: str | None, cause: str) -> None:
        super().__init__(cause)
        self.key = key


def parse_toml(label: object, lines: Sequence[str]) -> dict[str, Any]:
    try:
        return tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        position = re.search(r"at line (\d+)", str(error))
        raise UsageError(f"{label}:{position[1] if position else len(lines)}: this is not TOML: {error}") from None


def line_of(lines: Sequence[str], start: int, key: str | None) -> int:
    """The first line from `start` on that sets the key, which tomllib does not tell. Failing that, `start` itself."""
    sets_key = re.compile(rf"""\s*(\[+\s*(issue\.)?)?["']?{re.escape(key or "")}["']?\s*[=.\]]""")
    return 1 + next((n for n in range(start, len(lines)) if key and sets_key.match(lines[n])), start)


def check_keys(what: str, table: Collection[str], keys: Sequence[str], required: Iterable[str]) -> None:
    for key in table:
        if key not in keys:
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(key.lower(), keys, 1))
            raise Invalid(key, f"unknown key {key!r}.{hint} The keys are {', '.join(keys)}.")
    if missing := [key for key in required if key not in table]:
        raise Invalid(None, f"the {what} lacks {' and '.join(missing)}")


def as_text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise Invalid(key, f"{key} takes text in quotes, not {value!r}")
    return value


def as_names(key: str, value: Any, choices: Collection[str] | None = None) -> tuple[str, ...]:
    """One name or a list of them."""
    names = tuple(as_text(key, item).strip() for item in (value if isinstance(value, list) else [value]))
    for name in names:
        if choices is not None and name not in choices:
            raise Invalid(key, f"{key} does not take {name!r}; it takes {', '.join(choices)}")
    return names


def is_link(text: str) -> bool:
    return re.fullmatch(r"https?://\S+", text) is not None
