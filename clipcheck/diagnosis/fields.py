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
    return max((value for value in ratios if value is not None), key=lambda value: abs(value - 1), default=None)


def located(cause: Cause, params: Sequence[ParamLayout]) -> Cause:
    """Return the cause with the placement that its parameters share and, if it has no dtype, with the first one's."""
    by_name = {param.name: param for param in params}
    named = [by_name[name] for name in cause.parameters if name in by_name]
    if not named:
        return cause
    placements = {str(param.placement) for param in named}
    placement = placements.pop() if len(placements) == 1 else ""
    return dataclasses.replace(cause, placement=placement, dtype=cause.dtype or named[0].dtype)


def based_on(basis: Basis, cause: Cause) -> Cause:
    """Return the cause, marked as measured on something other than the failing call."""
    return dataclasses.replace(cause, bases=(basis, *cause.bases))
