"""The check on a job that calls its clip after the optimizer's step."""

import math
from collections.abc import Iterator

from clipcheck.core.causes import CauseKind
from clipcheck.core.verdict import OUTSIDE, Check, CheckName
from clipcheck.judge.joining.steps import RecordedStep
from clipcheck.judge.step_checks.findings import StepFinding


def check_late_clip(step: RecordedStep) -> Iterator[StepFinding]:
    """Fail if the optimizer consumed gradients that such a clip would have scaled down."""
    late = [rank.late_clips[step.number] for rank in step.model.ranks if step.number in rank.late_clips]
    norm, margin = math.hypot(*step.consumed.wholes.norm), 1 + step.precision.half_digits
    message = ""
    if late and all(norm > clip.max_norm * margin for clip in late):
        message = f"the optimizer consumed a norm of {norm:.6g}, and max_norm is {late[0].max_norm:.6g}"
    elif late and all(clip.factor * margin < 1 for clip in late):
        message = f"the optimizer consumed a norm of {norm:.6g}, which is then scaled by {late[0].factor:.3g}"
    if message:
        yield StepFinding.of(CheckName.GRADS, Check(OUTSIDE, message=message), CauseKind.NOT_SCALED)
