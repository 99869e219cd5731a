"""The immutable program: inputs, ATen calls and outputs, with its text form. Nothing here imports torch."""

from difftest.program.literals import ParseError
from difftest.program.model import (
    DTYPES,
    MODES,
    Call,
    Mode,
    Program,
    Ref,
    Scalar,
    Stored,
    Symbol,
    TensorSpec,
    Value,
    map_leaves,
    refs_in,
)
from difftest.program.parse import parse_program, parse_programs, parse_row
from difftest.program.printing import case_id, format_program, format_row, format_value

__all__ = [
    "DTYPES",
    "MODES",
    "Call",
    "Mode",
    "ParseError",
    "Program",
    "Ref",
    "Scalar",
    "Stored",
    "Symbol",
    "TensorSpec",
    "Value",
    "case_id",
    "format_program",
    "format_row",
    "format_value",
    "map_leaves",
    "parse_program",
    "parse_programs",
    "parse_row",
    "refs_in",
]
