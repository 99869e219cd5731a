"""What reading traces gives."""

from dataclasses import dataclass, field

from difftest.program import Program


@dataclass(slots=True)
class Case:
    """One distinct program, with every row that recorded it merged in."""

    id: str
    program: Program
    origin: str
    """Where it was first read, as `FILE:LINE`."""
    op: str | None = None
    args: str | None = None
    """The op and args as recorded. A longer program has neither."""
    models: dict[str, int] = field(default_factory=dict)
    """How often each model makes the call; 1 where the format has no counts."""
    rows: int = 1
    synthetic: bool = False
    """No model was recorded making this call."""
    aliases: list[str] = field(default_factory=list)
    """The names of other programs with the same body."""
    count: int = 0
    """The recorded calls in all, with those of rows that name no model."""


@dataclass(frozen=True, slots=True)
class Problem:
    """A row or program that cannot be run as written."""

    origin: str
    cause: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.cause}"


@dataclass(slots=True)
class Traces:
    cases: list[Case] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """What was left unread without being an error, such as an unknown column, as `FILE:LINE: text`."""
