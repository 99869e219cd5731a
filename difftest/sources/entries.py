"""What a reader finds in one file, before rows are parsed and merged."""

from typing import NamedTuple, TypeAlias

from difftest.program import ParseError, Program


class Row(NamedTuple):
    op: str
    args: str
    models: tuple[str, ...] = ()
    calls: int = 1
    """How often each of the models makes the call; 0 marks a synthetic row."""
    kwargs: str = ""
    """Keywords from a column of their own."""


class Chain(NamedTuple):
    """A captured program, with how often each model runs it."""

    program: Program
    models: dict[str, int]


class Remark(NamedTuple):
    """Something that was left unread, or could be read in another way. It stops nothing, but the user is told."""

    text: str


COMMENTED_OUT = Remark("a row is left out because it is in a comment")

Entry: TypeAlias = tuple[int, Row | Program | Chain | Remark | ParseError]
"""A line number, and what is there or what is wrong with it."""


def holds_args(text: str) -> bool:
    return "((" in text or "(T(" in text


class Unreadable(Exception):
    """A whole file cannot be read. The message gives the cause, and the caller adds the file's name."""
