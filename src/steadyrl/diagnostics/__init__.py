"""Rule-based diagnosis of a run: the cause of a failure, the evidence and a command that fixes it.

The rules read only the run's logs, so they need neither JAX nor the env.
"""

from steadyrl.diagnostics.findings import Finding, diagnose, diagnose_seeds, format_verdict
from steadyrl.diagnostics.fixes import Cause

__all__ = ["Cause", "Finding", "diagnose", "diagnose_seeds", "format_verdict"]
