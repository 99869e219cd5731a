"""The public names for writing an adapter. See docs/backends.md."""

from difftest.aten import to_graph
from difftest.backend.protocol import Backend, Declined, Executable, Target, Unavailable, Unsupported
from difftest.program import Program

__all__ = ["Backend", "Declined", "Executable", "Program", "Target", "Unavailable", "Unsupported", "to_graph"]
