"""The checks on a job against its reference that hold whatever their data and weights are."""

import math
import statistics
from collections.abc import Iterator, Sequence

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.verdict import CheckName
from clipcheck.judge.clip_history import ClipHistory
from clipcheck.judge.step_checks.findings import StepFinding
from clipcheck.judge.tallies import StepTally

_COUNTING_SLACK = 0.2
"""A trainer may count tokens that its loss does not, as transformers does the first of each row."""


def steady_total(steps: Sequence[StepTally]) -> float | None:
    """Return what multiple of the mean loss's gradient every full step has, if there is one."""
    most = max((step.microbatches for step in steps), default=0)
    full = [step for step in steps if step.microbatches == most]
    first = full[0].total if full else None
    if first is None or not all(math.isclose(step.total or 0, first, rel_tol=2 * step.total_rtol) for step in full):
        return None
    whole = round(max(first, 1 / first)) if first > 0 else 0
    if math.isclose(max(first, 1 / first), whole, rel_tol=full[0].total_rtol):
        return float(whole) if first > 1 else 1 / whole
    return first


def _usual_total(steps: Sequence[StepTally]) -> float | None:
    """Return the median total of a mean over tokens. That of a sum grows with the batch, and says nothing."""
    totals = [step.total for step in steps if step.total and step.tokens > 2 * step.total]
    is_steady = len(totals) == len(steps) > 0 and max(totals) <= min(totals) * (1 + _COUNTING_SLACK)
    return statistics.median(totals) if is_steady else None


def check_totals(job: Sequence[StepTally], reference: Sequence[StepTally]) -> Iterator[StepFinding]:
    """Fail a job whose gradient is another multiple of the mean over its tokens than the reference's."""
    ours, theirs = _usual_total(job), _usual_total(reference)
    if not ours or not theirs:
        return
    whole = round(max(ours / theirs, theirs / ours))
    if whole > 1:
        factor = float(whole) if ours > theirs else 1 / whole
        factor = factor if math.isclose(factor, ours / theirs, rel_tol=_COUNTING_SLACK) else ours / theirs
        cause = Cause(CauseKind.GRADIENT_FACTOR, factor=factor, evidence=ev.OtherTotal(ours, theirs))
        message = f"the gradient is {ours:.3g} times the mean over tokens, and in the reference {theirs:.3g} times"
        yield StepFinding.failure(CheckName.TOKEN_WEIGHTS, message, cause)


def check_thresholds(job: ClipHistory, reference: ClipHistory) -> Iterator[StepFinding]:
    """Fail a job whose clip brought the probe's gradients to another norm than the reference's did."""
    ours, theirs = job.threshold, reference.threshold
    if ours is None or theirs is None:
        return
    is_same = math.isclose(ours.value, theirs.value, rel_tol=ours.tolerance + theirs.tolerance)
    if not is_same or ours.p != theirs.p:
        kind = CauseKind.NOT_SCALED if math.isinf(ours.value) else CauseKind.THRESHOLD
        cause = Cause(kind, evidence=ev.OtherThreshold(ours.value, theirs.value, ours.p, theirs.p))
        message = f"in the probe, it clips to {ours.value:.6g}, and the reference to {theirs.value:.6g}"
        yield StepFinding.failure(CheckName.PARITY, message, cause)
