"""Compares the norm that a job's clip leaves with the one that the reference's always leaves.

That norm is max_norm, whatever the gradients' noise, so it judges a hand-written clip far more tightly than its factor.
"""

from clipcheck.core.floats import FORMATS
from clipcheck.core.verdict import BOUNDED, OUTSIDE, Check
from clipcheck.recording.judging.acting import ClippedNorm, Limit
from clipcheck.recording.records import Gap

_USUAL = 6
"""Roundings by which two right clips in 16 bits differ in practice."""
_STEADY, _USUAL_IF_STEADY = 0.1, 0.5
"""A clip whose norms spread over less than so many roundings computes in fp32, and only rounds each element."""

IN_DOUBT = Gap(
    "Its clip leaves another norm than the reference's. Rounding in 16 bits could do that, and so could a fault.",
    "Name the function with --clip, and have it return its norm in fp32.",
)


def check_limit(own: ClippedNorm, limit: Limit, reference: str) -> Check:
    """Return the check on one step's clipped norm."""
    value = own.values[limit.p]
    error, bound = abs(value / limit.value - 1), own.tolerance + limit.tolerance + min(limit.spread, limit.tolerance)
    message = f"after the clip the norm is {value:.6g}, and in {reference} {limit.value:.6g}"
    return Check(OUTSIDE if error > bound else BOUNDED, error, bound, None, message)


def is_unusual(check: Check, limit: Limit, dtypes: set[str]) -> bool:
    """Return whether a norm of gradients in these dtypes is further off than rounding usually takes it."""
    if not (narrow := dtypes & {"bf16", "fp16"}):
        return False
    roundoff = max(FORMATS[dtype].roundoff for dtype in narrow)
    usual = _USUAL_IF_STEADY if limit.spread < _STEADY * roundoff else _USUAL
    return (check.error or 0.0) > usual * roundoff
