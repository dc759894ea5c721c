"""Checks that the reference's gradients depend on what it is fed, and on nothing else.

A script may take a token count, a mask or noise from somewhere that was not replaced. So the reference runs once more,
with the same weights and samples in every step, while its own data go on changing. Its second step has more padding, if
any was added, and must give the gradients of its first. Its third has each sample twice, which leaves a mean as it is,
and doubles a sum.
"""

import enum

import numpy as np

from clipcheck.core.precision import MEASURED_MULTIPLE
from clipcheck.judge.outlines import StepOutline
from clipcheck.judge.pairs import StepPair
from clipcheck.recording.judged_job import JudgedJob

PADDED_STEP, DOUBLED_STEP = 2, 3
_SMALLEST_TOLERANCE = 1e-4


class Loss(enum.Enum):
    """What the control run shows of the reference's loss."""

    MEAN = enum.auto()
    """It depends only on what is fed, and not on the number of samples, as far as that was tried."""
    SUM = enum.auto()
    """It grows with the number of samples."""
    MISLED = enum.auto()
    """It depends on something else too, or the run failed."""


def _is_multiple(outline: StepOutline | None, first: StepOutline, factor: float) -> bool:
    if outline is None:
        return False
    pair = StepPair(outline, first)
    telling = pair.is_telling
    differences = pair.before.differences
    tolerance = max(MEASURED_MULTIPLE * pair.precision.roundoff, _SMALLEST_TOLERANCE)
    is_scaled = abs(np.median(differences.norm_ratio[telling]) / factor - 1) <= tolerance
    return bool(is_scaled and np.median(differences.angle[telling]) <= pair.precision.rtol / 2)


def read_control(control: JudgedJob, is_doubled: bool) -> Loss:
    """Return what a control run shows."""
    first, padded, doubled = map(control.outline, (1, PADDED_STEP, DOUBLED_STEP))
    if first is None or not _is_multiple(padded, first, 1):
        return Loss.MISLED
    if not is_doubled or _is_multiple(doubled, first, 1):
        return Loss.MEAN
    return Loss.SUM if _is_multiple(doubled, first, 2) else Loss.MISLED
