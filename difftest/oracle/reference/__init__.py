"""What a program should give: its values in f64, each with its bound."""

from difftest.oracle.reference.compute import memory_needed, reference

__all__ = ["memory_needed", "reference"]
