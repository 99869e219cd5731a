"""The text files of a capture: an ordinary CSV table and an ordinary `.prog` file, each with a stamp in a comment."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence

from difftest.program import ParseError, Program, format_program
from difftest.program.printing import format_line
from difftest.sources.cases import Case
from difftest.sources.entries import Chain, Entry, Unreadable

_VERSION = "1"
STAMP = f"# difftest capture format {_VERSION}"
_STAMP = re.compile(r"\W*+difftest capture format (\w++)")
_COUNTS = re.compile(r"#\s*+calls:(.*)")


def format_rows(cases: Iterable[Case], notes: Iterable[str] = ()) -> str:
    text = io.StringIO()
    text.writelines(f"{line}\n" for line in [STAMP, *(f"# {note}" for note in notes)])
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["op_name", "args", "model", "count"])
    table.writerows([case.op, case.args, model, calls] for case in cases for model, calls in case.models.items())
    return text.getvalue()


def format_chains(cases: Sequence[Case]) -> str:
    parts = [f"{format_line(case.program for case in cases)}{STAMP}\n"]
    for case in cases:
        header, body = format_program(case.program).split("\n", 1)
        parts.append(f"{header}\n# calls: {json.dumps(case.models)}\n{body}")
    return "\n".join(parts)


def is_captured(lines: Sequence[str]) -> bool:
    """Whether the file has a capture's stamp. That of a later format raises `Unreadable`."""
    for line in lines[:10]:
        if stamp := _STAMP.match(line):
            if stamp[1] != _VERSION:
                raise Unreadable(f"it is a capture in format {stamp[1][:20]}: this difftest reads format {_VERSION}")
            return True
    return False


def with_counts(entries: Iterable[Entry], lines: Sequence[str]) -> Iterator[Entry]:
    """Give each program the counts in the comment below its header."""
    for line, entry in entries:
        below = next((lines[at].strip() for at in range(line, len(lines)) if lines[at].strip()), "")
        counts = _COUNTS.fullmatch(below)
        yield line, _chain(entry, counts[1]) if counts and isinstance(entry, Program) else entry


def _chain(program: Program, text: str) -> Chain | ParseError:
    try:
        models = json.loads(text)
    except (ValueError, RecursionError):
        models = None
    if not isinstance(models, dict) or not all(
        name.isprintable() and type(calls) is int and 0 < calls < 2**63 for name, calls in models.items()
    ):
        return ParseError("""a chain's counts are written '# calls: {"MODEL": COUNT}'""")
    return Chain(program, models)
