"""Reads a hand-written clip in the probe, from the numbers that the job divided with or turned into Python's.

The factor that a rank applied is max_norm over the norm that it used. In the probe the norm is far from any other
number of the job, and a max_norm has few digits. So the number that makes it a round one is that norm.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from clipcheck.core.recording_format import ClipCall

_PRECISE, _VERY_PRECISE = 1e-3, 1e-5
"""With more rounding than these, any number is near one of two digits, or of three."""
SUM_RTOL = 2.5e-4
"""A hand-written norm is a long sum in fp32, whose error was not measured. It keeps half of its digits."""


class _Reading(NamedTuple):
    max_norm: float
    norm: float | None
    norm_type: float | None = None


def _is_round(value: float, rtol: float, most_digits: int = 3) -> bool:
    digits = min(most_digits, 3 if rtol < _VERY_PRECISE else 2 if rtol < _PRECISE else 1)
    return math.isclose(value, float(f"{value:.{digits}g}"), rel_tol=rtol)


def _read_rank(
    scalars: Sequence[tuple[float, bool]], factor: float, true_norms: Mapping[float, float], rtol: float, ranks: int
) -> _Reading | None:
    def is_true(value: float) -> bool:
        return any(math.isclose(value, norm, rel_tol=rtol + SUM_RTOL) for norm in true_norms.values())

    def is_near(value: float) -> bool:
        return any(norm / (2 * ranks) < value < norm * 2 * ranks for norm in true_norms.values())

    for value, is_read in reversed(scalars):
        if not is_read and is_near(value) and (is_true(value) or rtol > _PRECISE or _is_round(factor * value, rtol)):
            return _Reading(factor * value, value)
    # What Python then does with a number is not seen. It may take a root, or divide by the number of ranks.
    numbers = [form for value, is_read in scalars if is_read for form in (value, math.sqrt(value))]
    others = [value for value in numbers if is_near(value) and not is_true(value)]
    counts = [count for count in range(2, ranks + 1) if ranks % count == 0]
    if rtol > _PRECISE:
        others = [value for value in others if any(is_true(value / math.sqrt(count)) for count in counts)]
    others = [value for value in others if rtol > _PRECISE or _is_round(factor * value, max(rtol, _VERY_PRECISE))]
    if right := [p for p, norm in true_norms.items() if _is_round(factor * norm, rtol + SUM_RTOL)]:
        return None if others and ranks > 1 else _Reading(factor * true_norms[right[0]], None, right[0])
    counted = [true_norms[2.0] * math.sqrt(count) for count in counts if 2.0 in true_norms]
    others = others or [norm for norm in counted if _is_round(factor * norm, SUM_RTOL, most_digits=1)]
    return _Reading(factor * others[-1], others[-1]) if others and rtol < _PRECISE else None


def _may_be_of_a_higher_order(norm: float, true_norms: Mapping[float, float], rtol: float, ranks: int) -> bool:
    """Return whether a norm lies between the inf norm and the L2 norm, and is no mean of the ranks' squares."""
    l2, largest = true_norms.get(2.0, 0.0), true_norms.get(math.inf, 0.0)
    is_a_mean = any(math.isclose(norm * math.sqrt(count), l2, rel_tol=rtol) for count in range(1, ranks + 1))
    return largest * (1 + rtol) < norm < l2 and not is_a_mean


def read_calls(
    scalars: Sequence[Sequence[tuple[float, bool]]],
    factors: Sequence[float],
    true_norms: Mapping[float, float],
    roundoff: float,
) -> list[ClipCall] | None:
    """Return each rank's clip as a call, or None unless all show one max_norm. Norms are by their type."""
    rtol, readings = 4 * roundoff + 3e-6, []
    for of_rank, factor in zip(scalars, factors, strict=True):
        if not 0 < factor < 0.5 or (reading := _read_rank(of_rank, factor, true_norms, rtol, len(factors))) is None:
            return None
        readings.append(reading)
    max_norm, norm = readings[0].max_norm, readings[0].norm
    is_shared = all(reading.norm == norm for reading in readings)
    if norm and is_shared and _may_be_of_a_higher_order(norm, true_norms, rtol + SUM_RTOL, len(factors)):
        return None
    if not all(math.isclose(reading.max_norm, max_norm, rel_tol=2 * rtol) for reading in readings):
        return None
    return [ClipCall("", (), max_norm, readings[0].norm_type, reading.norm) for reading in readings]
