"""Names the causes of a failure by measurement, knowing nothing of the implementation's source.

A cause is named only if it accounts for what was seen. Otherwise the diagnosis says that none fits. A further
cause is named only if the evidence shows it independently of the first. Causes come gravest first.
"""

from clipcheck.diagnosis.calls import diagnose_call, gravest, on_one_rank
from clipcheck.diagnosis.guard import attempt
from clipcheck.diagnosis.rank_failures import diagnose_failure, set_order
from clipcheck.diagnosis.step_setup import StepSetup
from clipcheck.diagnosis.training import diagnose_step

__all__ = [
    "StepSetup",
    "attempt",
    "diagnose_call",
    "diagnose_failure",
    "diagnose_step",
    "gravest",
    "on_one_rank",
    "set_order",
]
