"""Programs in torch's terms: operators and their schemas, running a program, and its FX graph."""

from difftest.aten.graph import to_graph
from difftest.aten.interpret import execute, flatten
from difftest.aten.schema import (
    SHORT_NAMES,
    TORCH_DTYPES,
    InvalidCall,
    bind,
    functional,
    resolve,
    with_arguments,
    written,
)

__all__ = [
    "SHORT_NAMES",
    "TORCH_DTYPES",
    "InvalidCall",
    "bind",
    "execute",
    "flatten",
    "functional",
    "resolve",
    "to_graph",
    "with_arguments",
    "written",
]
