"""Reports: one HTML page, with each figure also as PNG and PDF and each table as CSV."""

from trace_analysis.report.comparison import write_comparison
from trace_analysis.report.single import write_report

__all__ = ["write_comparison", "write_report"]
