"""Fills in the fields that causes of all kinds share."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

from clipcheck.core.causes import Basis, Cause
from clipcheck.core.param_layout import ParamLayout


def ratio(got: float | None, expected: float) -> float | None:
    """Return a value as a multiple of the expected one, or None if there is no such finite number."""
    if got is None or not expected or not math.isfinite(expected) or not math.isfinite(got / expected):
        return None
    return float(got / expected)


def furthest(ratios: Iterable[float | None]) -> float | None:
    """Return the ratio that is furthest from 1."""
    return max((each for each in ratios if each is not None), key=lambda each: abs(each - 1), default=None)


def located(cause: Cause, params: Sequence[ParamLayout]) -> Cause:
    """Return the cause with the placement of its first parameter and, if it has no dtype yet, with that one's."""
    first = next((param for param in params if param.name in cause.parameters[:1]), None)
    if first is None:
        return cause
    return dataclasses.replace(cause, placement=str(first.placement), dtype=cause.dtype or first.dtype)


def based_on(basis: Basis, cause: Cause) -> Cause:
    """Return the cause, marked as measured on something other than the failing call."""
    return dataclasses.replace(cause, bases=(basis, *cause.bases))
