"""A self-contained HTML report on any number of runs, with no scripts and no network requests."""

from steadyrl.reporting.page import report

__all__ = ["report"]
