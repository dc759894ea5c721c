"""Compares trained tensors with the single device's: the arithmetic behind `synced` and `trajectory`."""

import math
from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from clipcheck.core.floats import FORMATS, round_to
from clipcheck.core.shards import Shard
from clipcheck.core.text import name_ranks
from clipcheck.core.training import Arrays
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, Check, CheckName, Verdict

MULTIPLE = 12
"""A right result may be this many times as far from float64 as one device is in the same precision."""


Compared = tuple[Shard, np.ndarray]
"""A shard, and the values that it should have. Both may be a sketch that keeps their lengths and their angle."""


def with_expected(shards: Iterable[Shard], wholes: Arrays) -> list[Compared]:
    """Pair each shard with its elements of the whole tensor. Shards of other parameters are left out."""
    return [(shard, shard.within(wholes[shard.param]).ravel()) for shard in shards if shard.param in wholes]


def length(values: np.ndarray) -> float:
    """Return the 2-norm."""
    return float(np.sqrt(np.square(values).sum()))


def allowance(own_error: float, size: float, dtype: str) -> float:
    """Return how far a right result may be from float64, given how far one device is.

    For an fp64 case that error is measured in fp32, and scaled down by the 29 bits between them. It is never
    taken as less than one rounding, which luck could otherwise make it.
    """
    if dtype == "fp64":
        own_error *= 2.0**-29
    return MULTIPLE * max(own_error, FORMATS[dtype].roundoff * size)


def compare_tensors(
    check: CheckName, pairs: Iterable[Compared], sizes: Mapping[str, float], allowed: Mapping[str, float], dtype: str
) -> Verdict:
    """Check many tensors. The error of each is the 2-norm of its difference, with the worst copy of each shard."""
    misses: dict[str, dict[Hashable, float]] = {name: {} for name in allowed}
    members: dict[str, list[tuple[Compared, float]]] = {name: [] for name in allowed}
    is_bitwise = True
    for shard, expected in pairs:
        with np.errstate(invalid="ignore", over="ignore"):
            miss = length(shard.values - expected)
        miss = miss if math.isfinite(miss) else math.inf
        copies = misses[shard.param]
        copies[shard.part.replica] = max(miss, copies.get(shard.part.replica, 0.0))
        members[shard.param].append(((shard, expected), miss))
        is_bitwise = is_bitwise and np.array_equal(shard.values, round_to(expected, dtype))
    errors = {name: math.hypot(*copies.values()) for name, copies in misses.items()}
    wrong: dict[str, dict[int, float]] = {}
    for name in (name for name, error in errors.items() if error > allowed[name]):
        limit = allowed[name] / math.sqrt(len(misses[name]))
        wrong[name] = {rank: _factor(*pair) for pair, miss in members[name] if miss > limit for rank in pair[0].ranks}
    relative = {name: _ratio(error, sizes[name]) for name, error in errors.items()}
    worst = max(errors, key=lambda name: (_ratio(errors[name], allowed[name]), relative[name]), default=None)
    if worst is None:
        return Verdict({check: Check()})
    error, bound = relative[worst], _ratio(allowed[worst], sizes[worst])
    message = f"{worst} differs from one device's"
    if worst in wrong:
        rank, factor = next(iter(wrong[worst].items()))
        relation = "no multiple of that" if math.isnan(factor) else f"about {factor:.6g} times that"
        message += f" on {name_ranks(wrong[worst])}: on rank {rank} it is {relation}"
        if len(wrong) > 1:
            message += f"; {len(wrong) - 1} more parameters differ"
    grade = OUTSIDE if wrong else BITWISE if is_bitwise else BOUNDED
    ranks = tuple(sorted({rank for factors in wrong.values() for rank in factors}))
    ulps = error / (2 * FORMATS[dtype].roundoff)
    return Verdict({check: Check(grade, error, bound, ulps, message, ranks)}, {}, relative, wrong)


def _ratio(value: float, scale: float) -> float:
    return value / scale if scale else math.inf if value else 0.0


def _factor(shard: Shard, expected: np.ndarray) -> float:
    """Return the multiple of the expected values that comes closest to those seen."""
    square = float(expected @ expected)
    with np.errstate(invalid="ignore", over="ignore"):
        return float(shard.values @ expected) / square if square else math.nan
