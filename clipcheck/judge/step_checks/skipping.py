"""The check on a step whose update a GradScaler left out."""

from collections.abc import Iterator

from clipcheck.core.causes import CauseKind
from clipcheck.core.text import name_ranks
from clipcheck.core.verdict import OUTSIDE, Check, CheckName
from clipcheck.judge.joining.steps import RecordedStep
from clipcheck.judge.step_checks.findings import StepFinding


def check_skipping(step: RecordedStep) -> Iterator[StepFinding]:
    """Check that every rank skipped it."""
    check = Check()
    if others := tuple(rank for rank in range(len(step.updates)) if rank not in step.skipping):
        message = f"{name_ranks(step.skipping)} skipped the update for an overflow, and {name_ranks(others)} did not"
        check = Check(OUTSIDE, message=message, ranks=others)
    yield StepFinding.of(CheckName.NONFINITE, check, CauseKind.OVERFLOW_DISAGREEMENT)
