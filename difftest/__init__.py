"""Replay ATen operator calls through several compilers and find where they diverge."""

__version__ = "0.1.0"
