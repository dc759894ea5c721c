"""The rough size of a numeric fault: measuring it in a result, and the range in which it counts as the same.

A norm or a coefficient that is `f` times the right one gets the range from f^(2/3) to f^(3/2), so that neither 0 nor
the other direction is in it. Any other check gets 2/3 to 3/2 of its error, and a rounding fault up to eight roundings.
"""

import math
import sys
from collections.abc import Iterable
from typing import NamedTuple

from clipcheck.core.floats import FORMATS
from clipcheck.core.results import Result
from clipcheck.core.verdict import CheckName

WITH_FACTOR = (CheckName.NORM, CheckName.LOGGED, CheckName.COEFFICIENT)
"""These checks compare one number with the expected one, so their size has a direction."""
_SPREAD = 1.5
"""On the same gradients, a fault counts as the same if it is up to this many times larger or smaller."""
_ROUNDINGS = 8
_LARGEST_LOGARITHM = 700
"""A float can hold e to this power."""


class Range(NamedTuple):
    """The numbers from `least` to `most`, both included."""

    least: float
    most: float

    def holds(self, value: float | None) -> bool:
        """Return whether there is a value, and it lies in the range."""
        return value is not None and self.least <= value <= self.most

    def __str__(self) -> str:
        return f"{self.least:.12g}" if self.least == self.most else f"{self.least:.12g} to {self.most:.12g}"


def spanning(ranges: Iterable[Range]) -> Range:
    """Return the smallest range that holds them all."""
    leasts, mosts = zip(*ranges, strict=True)
    return Range(min(leasts), max(mosts))


def error_of(result: Result, check: str) -> float | None:
    """Return the check's relative error, with NaN as infinite."""
    error = result.check(check).error
    return math.inf if error is not None and math.isnan(error) else error


def factor_of(result: Result, check: str) -> float | None:
    """Return the worst rank's value as a multiple of the expected one, with NaN as infinite."""
    if result.expected is None or check not in WITH_FACTOR:
        return None
    if check == CheckName.COEFFICIENT:
        values, expected = result.coefficients, result.expected.coefficient
    else:
        values, expected = result.norms if check == CheckName.NORM else result.logged, result.expected.norm
    if not expected or not math.isfinite(expected):
        return None
    factors = [math.inf if math.isnan(value) else value / expected for value in values if value is not None]
    return max(factors, key=_distance_from_one, default=None)


def _distance_from_one(factor: float) -> float:
    return abs(math.log(factor)) if factor > 0 else math.inf


def widen_factors(factors: Range, spread: float) -> Range:
    """Return the range with the logarithms of its ends multiplied and divided by `spread`.

    So a range that holds neither 1, nor 0, nor the other direction, never comes to hold them.
    """

    def moved(factor: float, by: float) -> float:
        if factor <= 0 or factor == math.inf:
            return factor * by
        logarithm = by * math.log(factor)
        if logarithm > _LARGEST_LOGARITHM:
            return sys.float_info.max
        return max(_short_factor(math.exp(logarithm)), math.ulp(0))

    ends = [moved(end, by) for end in factors for by in (1 / spread, spread)]
    return Range(min(ends), max(ends))


def widen_errors(errors: Range, spread: float) -> Range:
    """Return the range with its least divided by `spread`, and its most multiplied."""
    return Range(_short(errors.least / spread), _short(errors.most * spread))


def around_factor(factor: float) -> Range:
    """Return the range of factors that are roughly this one."""
    return widen_factors(Range(factor, factor), _SPREAD)


def around_error(error: float) -> Range:
    """Return the range of errors that are roughly this one."""
    return widen_errors(Range(error, error), _SPREAD)


def up_to_rounding(error: float) -> Range:
    """Return every error that a few roundings give, in fp32 if that explains this one, and otherwise in 16 bits."""
    in_fp32, in_16_bits = (_ROUNDINGS * FORMATS[name].roundoff for name in ("fp32", "bf16"))
    return Range(0.0, _short(max(in_fp32 if error <= in_fp32 else in_16_bits, _SPREAD * error)))


def _short(value: float) -> float:
    return float(f"{value:.2g}")


def _short_factor(factor: float) -> float:
    """Keep two digits of the factor's distance from 1 or, where that is larger, of the factor itself."""
    return round(1 + _short(factor - 1), 15) if 0.5 < factor < 2 else _short(factor)
