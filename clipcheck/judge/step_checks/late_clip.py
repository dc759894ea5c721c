"""The check on a job that calls its clip after the optimizer's step."""

import math
from collections.abc import Iterator

from clipcheck.core.causes import CauseKind
from clipcheck.core.verdict import OUTSIDE, Check, CheckName
from clipcheck.judge.joining.steps import RecordedStep
from clipcheck.judge.step_checks.findings import StepFinding


def check_late_clip(step: RecordedStep) -> Iterator[StepFinding]:
    """Fail if the optimizer consumed gradients that such a clip would have scaled down."""
    limits = [rank.late_clips[step.number] for rank in step.model.ranks if step.number in rank.late_clips]
    norm = math.hypot(*step.consumed.wholes.norm)
    if limits and norm > max(limits) * (1 + step.precision.half_digits):
        message = f"the optimizer consumed a norm of {norm:.6g}, and max_norm is {max(limits):.6g}"
        yield StepFinding.of(CheckName.GRADS, Check(OUTSIDE, message=message), CauseKind.NOT_SCALED)
