"""Holding what a backend gave against the reference."""

from difftest.oracle.judge.power import weaknesses
from difftest.oracle.judge.verdict import judge

__all__ = ["judge", "weaknesses"]
