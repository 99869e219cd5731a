"""Examples for the passes that have no table to derive them from."""

from collections.abc import Iterator
from pathlib import Path

from difftest.backend import Program, parse_programs


def written_examples(file: Path) -> Iterator[tuple[str, Program]]:
    """Each program of the file is named after the pass that it is meant to fire."""
    for line, program in parse_programs(file.read_text()):
        if not isinstance(program, Program) or program.name is None:
            raise ValueError(f"{file}, line {line}: expected a program with a name, and found {program}")
        yield program.name, program
