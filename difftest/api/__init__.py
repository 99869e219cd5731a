"""The public names for checking programs from a test suite. See docs/api.md. Importing this does not import torch."""

from difftest.api.checker import Checker, Divergence, InconclusiveWarning, KnownIssueWarning, NothingCompared
from difftest.api.conformance import check_backend
from difftest.capture import Capture, capture
from difftest.errors import UsageError
from difftest.results import Result

__all__ = [
    "Capture",
    "Checker",
    "Divergence",
    "InconclusiveWarning",
    "KnownIssueWarning",
    "NothingCompared",
    "Result",
    "UsageError",
    "capture",
    "check_backend",
]
