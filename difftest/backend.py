"""The public names for writing an adapter. See docs/backends.md."""

from difftest.aten import to_graph
from difftest.program import Program
from difftest.runner.protocol import Backend, Declined, Executable, Target, Unavailable, Unsupported

__all__ = ["Backend", "Declined", "Executable", "Program", "Target", "Unavailable", "Unsupported", "to_graph"]
