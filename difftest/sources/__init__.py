"""Where recorded programs come from, and how some are chosen. Importing this package does not import torch."""

from difftest.sources.cases import Case, Problem, Traces
from difftest.sources.known import unknown_operators
from difftest.sources.loading import load
from difftest.sources.selection import select

__all__ = ["Case", "Problem", "Traces", "load", "select", "unknown_operators"]
