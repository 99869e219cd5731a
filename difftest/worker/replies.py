"""What a worker sends to the coordinator: any number of `Progress`, then one of the others.

Each goes with the number of the request that it answers.
"""

from dataclasses import dataclass
from typing import Any

from difftest.results.verdicts import Phase


@dataclass(frozen=True)
class Progress:
    phase: Phase


@dataclass(frozen=True)
class Answer:
    value: Any
    is_spent: bool = False
    """The backend has changed the process's numeric settings, so the process should take no other case."""
    held: int = 0
    """About how many bytes of its GPU the process has taken since it started."""


@dataclass(frozen=True)
class Fault:
    """difftest's own code raised."""

    traceback: str


@dataclass(frozen=True)
class DeviceLost:
    """The GPU can run nothing more in this process."""

    cause: str


@dataclass(frozen=True)
class DeviceFull:
    """difftest's own work found no room on the GPU."""

    cause: str


@dataclass(frozen=True)
class Refusal:
    """No case can run until the user has mended something, such as a full disk."""

    message: str
