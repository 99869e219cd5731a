"""What a reader finds in one file, before rows are parsed and merged."""

from typing import NamedTuple, TypeAlias

from difftest.program import ParseError, Program


class Row(NamedTuple):
    op: str
    args: str
    models: tuple[str, ...] = ()
    calls: int = 1
    """How often each of the models makes the call; 0 marks a synthetic row."""


class Chain(NamedTuple):
    """A captured program, with how often each model runs it."""

    program: Program
    models: dict[str, int]


Entry: TypeAlias = tuple[int, Row | Program | Chain | ParseError]
"""A line number, and what is there or what is wrong with it."""


class Unreadable(Exception):
    """A whole file cannot be read. The message gives the cause, and the caller adds the file's name."""
