"""Finds the faults in how a clip treats the loss scale. The general diagnosis would take them for miscounting."""

import math
from collections.abc import Callable

from clipcheck.core import reference
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.observation import Observation
from clipcheck.core.verdict import CheckName, Verdict
from clipcheck.diagnosis.fields import ratio

_UNMISTAKABLE = 256
"""From this scale up, no miscounting over real ranks comes near it, so it shows even beside another fault."""


def diagnose_loss_scale(
    call: Observation, verdict: Verdict, scale: float, without_clipping: Callable[[], Verdict]
) -> list[Cause]:
    """Return the cause, if a failing call is off by the loss scale. Its values are those that the optimizer would get.

    `without_clipping` judges the same call with a max_norm that no gradient reaches.
    """
    expected, failed = call.expected, verdict.failed()
    returned = [reading.norm for reading in call.readings if reading.norm is not None]
    if scale == 1 or not 0 < expected.norm < math.inf:
        return []

    def applies(coefficient: float) -> bool:
        slack = 0.01 * abs(expected.coefficient - coefficient) + expected.bounds.element(expected.dtype) * coefficient
        applied = verdict.coefficients.values()
        return (
            CheckName.GRADS in failed
            and bool(applied)
            and all(abs(factor - coefficient) <= slack for factor in applied)
        )

    def is_scaled(norm: float) -> bool:
        is_exactly = math.isclose(norm, scale * expected.norm, rel_tol=expected.bounds.norm)
        return is_exactly or (scale >= _UNMISTAKABLE and norm > math.sqrt(scale) * expected.norm)

    is_norm_scaled = CheckName.NORM in failed and bool(returned) and all(map(is_scaled, returned))
    seen = max(returned) if is_norm_scaled else scale * expected.norm
    too_early = reference.coefficient(seen, expected.max_norm, expected.eps)
    # Where the gradients are clipped, dividing twice looks just like clipping too early.
    if applies(expected.coefficient / scale) and CheckName.GRADS in without_clipping().failed():
        return [Cause(CauseKind.UNSCALED_TWICE, factor=1 / scale, dtype=expected.dtype)]
    if applies(too_early):
        factor = ratio(too_early, expected.coefficient)
        return [Cause(CauseKind.CLIPPED_BEFORE_UNSCALE, factor=factor, dtype=expected.dtype)]
    if is_norm_scaled:
        return [Cause(CauseKind.SCALED_NORM, factor=ratio(seen, expected.norm), dtype=expected.dtype)]
    return []
