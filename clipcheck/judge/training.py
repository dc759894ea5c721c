"""Compares trained tensors with the single device's: the arithmetic behind `synced` and `trajectory`."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from clipcheck.core.floats import FORMATS, round_to
from clipcheck.core.records import BITWISE, BOUNDED, OUTSIDE, Check, Verdict
from clipcheck.core.text import name_ranks

MULTIPLE = 12
"""A right result may be this many times as far from float64 as one device is in the same precision."""


class Share(NamedTuple):
    """What one rank has of one tensor, beside what it should have."""

    param: str
    rank: int
    copy: Hashable
    got: np.ndarray
    due: np.ndarray


def length(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).sum()))


def allowance(own_error: float, size: float, dtype: str) -> float:
    """One device's error is measured in fp32 for an fp64 case, and scaled down by the 29 bits between them.

    It is never taken as less than one rounding, which luck could otherwise make it.
    """
    own_error *= 2.0**-29 if dtype == "fp64" else 1
    return MULTIPLE * max(own_error, FORMATS[dtype].roundoff * size)


def compare_tensors(
    check: str, shares: Iterable[Share], sizes: Mapping[str, float], allowed: Mapping[str, float], dtype: str
) -> Verdict:
    """The error of a tensor is the 2-norm of its difference, taking the worst copy of each shard."""
    misses: dict[str, dict[Hashable, float]] = {name: {} for name in allowed}
    members: dict[str, list[tuple[Share, float]]] = {name: [] for name in allowed}
    is_bitwise = True
    for share in shares:
        with np.errstate(invalid="ignore", over="ignore"):
            miss = length(share.got - share.due)
        miss = miss if math.isfinite(miss) else math.inf
        misses[share.param][share.copy] = max(miss, misses[share.param].get(share.copy, 0.0))
        members[share.param].append((share, miss))
        is_bitwise = is_bitwise and np.array_equal(share.got, round_to(share.due, dtype))
    errors = {name: math.hypot(*copies.values()) for name, copies in misses.items()}
    wrong: dict[str, dict[int, float]] = {}
    for name in (name for name, error in errors.items() if error > allowed[name]):
        limit = allowed[name] / math.sqrt(len(misses[name]))
        wrong[name] = {share.rank: _factor(share) for share, miss in members[name] if miss > limit}
    relative = {name: _ratio(error, sizes[name]) for name, error in errors.items()}
    worst = max(errors, key=lambda name: (_ratio(errors[name], allowed[name]), relative[name]), default=None)
    if worst is None:
        return Verdict({check: Check()})
    error, bound = relative[worst], _ratio(allowed[worst], sizes[worst])
    message = f"{worst} differs from one device's"
    if worst in wrong:
        rank, factor = next(iter(wrong[worst].items()))
        message += f" on {name_ranks(wrong[worst])}: on rank {rank} it is about {factor:.6g} times that"
        message += f"; {len(wrong) - 1} more parameters differ" * (len(wrong) > 1)
    grade = OUTSIDE if wrong else BITWISE if is_bitwise else BOUNDED
    ranks = tuple(sorted({rank for factors in wrong.values() for rank in factors}))
    ulps = error / (2 * FORMATS[dtype].roundoff)
    return Verdict({check: Check(grade, error, bound, ulps, message, ranks)}, {}, relative, wrong)


def _ratio(value: float, scale: float) -> float:
    return value / scale if scale else math.inf if value else 0.0


def _factor(share: Share) -> float:
    """The multiple of the due values that comes closest to those seen."""
    square = float(share.due @ share.due)
    with np.errstate(invalid="ignore", over="ignore"):
        return float(share.got @ share.due) / square if square else math.nan
