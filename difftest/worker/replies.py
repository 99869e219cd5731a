"""What a worker sends to the coordinator: any number of `Progress`, then one of the others."""

from dataclasses import dataclass
from typing import Any

from difftest.results.verdicts import Phase


@dataclass(frozen=True)
class Progress:
    phase: Phase


@dataclass(frozen=True)
class Answer:
    value: Any


@dataclass(frozen=True)
class Fault:
    """difftest's own code raised."""

    traceback: str


@dataclass(frozen=True)
class DeviceLost:
    """The GPU can run nothing more in this process."""

    cause: str
