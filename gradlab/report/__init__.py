"""Reports as plain data, and their file format."""

from gradlab.report.findings import Finding
from gradlab.report.report import Report
from gradlab.report.steps import Step

__all__ = ["Finding", "Report", "Step"]
