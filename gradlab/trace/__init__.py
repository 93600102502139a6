"""Reports as plain data, and their file format."""

from gradlab.trace.findings import Finding
from gradlab.trace.report import Report
from gradlab.trace.steps import Step

__all__ = ["Finding", "Report", "Step"]
