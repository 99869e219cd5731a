"""Holding what a backend gave against the reference."""

from difftest.oracle.judge.power import power, qualified, weaknesses
from difftest.oracle.judge.verdict import judge

__all__ = ["judge", "power", "qualified", "weaknesses"]
