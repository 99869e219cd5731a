"""Output that is rich on a terminal and plain in a pipe. Users' text is never read as markup."""

import sys
from collections.abc import Iterable, Sequence
from enum import IntEnum

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from difftest.text import printable

STYLES = {
    "match": "green",
    "imprecise": "yellow",
    "inconclusive": "cyan",
    "mismatch": "bold red",
    "error": "red",
    "crash": "bold magenta",
    "timeout": "magenta",
    "unsupported": "dim",
    "skipped": "dim",
}


class Status(IntEnum):
    OK = 0
    FOUND = 1
    USAGE = 2
    INTERNAL = 3
    INTERRUPTED = 130
    BROKEN_PIPE = 141


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 10_000)


def say(text: str) -> None:
    print(printable(text), flush=True)


def complain(text: str) -> None:
    print(f"difftest: {printable(text)}", file=sys.stderr, flush=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], numeric: bool = False) -> None:
    """With `numeric`, every column but the first is aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD if sys.stdout.isatty() else None, pad_edge=False)
    for position, header in enumerate(headers):
        table.add_column(header, justify="right" if numeric and position else "left", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    output = console()
    with output.capture() as captured:
        output.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)
