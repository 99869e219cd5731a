"""The HTML report."""

from difftest.report.html import write_report

__all__ = ["write_report"]
