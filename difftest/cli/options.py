"""Reading the values of `difftest run`'s options."""

import re
from collections.abc import Sequence
from typing import TypeVar

from difftest.errors import UsageError

Choice = TypeVar("Choice", bound=str)
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


def choices(option: str, text: str, allowed: Sequence[Choice]) -> tuple[Choice, ...]:
    """Names separated by commas, in the order of `allowed`."""
    given = [name.strip() for name in text.split(",")]
    for name in given:
        if name not in allowed:
            raise UsageError(f"{option} does not take {name!r}; it takes {', '.join(allowed)}")
    return tuple(name for name in allowed if name in given)


def seconds(option: str, text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*)\s*([smh]?)", text.strip())
    if match is None or not float(match[1]):
        raise UsageError(f"{option} takes a time such as 90s, 10m or 1h, not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]
