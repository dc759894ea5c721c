"""The checks on a step whose gradients are not finite, or whose update ruins the weights."""

from collections.abc import Iterator

import numpy as np

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.recording_format import SKIP_NONFINITE
from clipcheck.core.text import name_ranks
from clipcheck.core.verdict import OUTSIDE, Check, CheckName
from clipcheck.judge.joining.steps import RecordedStep
from clipcheck.judge.step_checks.findings import StepFinding

_LARGEST_NORM = 1e15
"""Above this, the recorder's own squares may overflow."""


def check_skipping(step: RecordedStep) -> Iterator[StepFinding]:
    """Check that every rank skipped the update, if one did."""
    check = Check()
    if others := tuple(rank for rank in range(len(step.updates)) if rank not in step.skipping):
        message = f"{name_ranks(step.skipping)} skipped the update for an overflow, and {name_ranks(others)} did not"
        check = Check(OUTSIDE, message=message, ranks=others)
    yield StepFinding.of(CheckName.NONFINITE, check, CauseKind.OVERFLOW_DISAGREEMENT)


def _has_loss_scale(step: RecordedStep) -> bool:
    """An engine's own scale shows only as a loss whose tokens weigh more than 1."""
    terms = (term for passes in step.contributions.passes for lines in passes for term in lines[-1].losses)
    return step.loss_scale != 1 or any(term.weight > 1 for term in terms)


def check_overflow(step: RecordedStep) -> Iterator[StepFinding]:
    """Fail gradients that are not finite, though every contribution is. A loss scaler may skip their step."""
    given = step.contributions
    overflows = (given.power > 0) & ~np.isfinite(step.before.wholes.norm) & (np.sqrt(given.power) < _LARGEST_NORM)
    if overflows.any() and not given.overflows.any() and (step.ruins_weights or not _has_loss_scale(step)):
        cause = Cause(CauseKind.REDUCTION_OVERFLOW, step.model.names(overflows), evidence=ev.SumOverflows())
        yield StepFinding.failure(
            CheckName.COUNTED_ONCE, "finite contributions add up to gradients that are not finite", cause
        )


def check_ruined_weights(step: RecordedStep) -> Iterator[StepFinding]:
    """Fail an update that makes weights NaN or infinite, where the step is to blame, and not the data or the model.

    torch itself applies such gradients. So a job must skip them only under a loss scale, or if it is declared to.
    """
    given = step.contributions
    if not step.ruins_weights or not given.were_recorded:
        return
    spoiled = [(rank, lines[-1]) for rank, lines in given.nonfinite_passes]
    is_declared = SKIP_NONFINITE in step.model.recording.settings.policies
    if not spoiled and not given.power.any() and not np.isfinite(step.consumed.wholes.norm).all():
        cause = Cause(CauseKind.NONFINITE_SCALING, evidence=ev.ZeroNorm())
    elif spoiled and all(line.losses and not any(term.count != 0 for term in line.losses) for _, line in spoiled):
        ranks = tuple(dict.fromkeys(rank for rank, _ in spoiled))
        cause = Cause(CauseKind.NONFINITE_SCALING, ranks=ranks, evidence=ev.TokenlessPass(step.number))
    elif spoiled and (is_declared or step.loss_scale != 1):
        cause = Cause(CauseKind.NONFINITE_STEP, evidence=ev.NotSkipped(step.number, is_declared))
    else:
        return
    yield StepFinding.failure(CheckName.NONFINITE, "the update makes weights NaN or infinite", cause)
