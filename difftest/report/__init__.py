"""The HTML report, and the files for CI."""

from difftest.report.html import write_comparison, write_report
from difftest.report.junit import write_junit
from difftest.report.markdown import write_summary

__all__ = ["write_comparison", "write_junit", "write_report", "write_summary"]
