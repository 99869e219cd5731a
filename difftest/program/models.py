"""A whole model as the subject of a case. Only a worker opens its file."""

from dataclasses import dataclass
from typing import TypeAlias

from difftest.program.model import Mode, Program

SOURCE, ARCHIVE, PICKLE = ".py", ".pt2", ".pickle"


@dataclass(frozen=True, slots=True)
class ModelFile:
    path: str
    """Absolute. Its suffix says what it holds."""
    mode: Mode = "eval"
    calls: tuple[int, ...] | None = None
    """Which of the file's calls are made, from 0, if not all."""


Compilable: TypeAlias = Program | ModelFile
