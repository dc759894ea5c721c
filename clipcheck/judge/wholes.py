"""Sums up whole gradients in a few figures that do not depend on the layout, so that reports can compare layouts."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from clipcheck.core.floats import round_to
from clipcheck.core.observation import Observation
from clipcheck.core.results import GradientRecord
from clipcheck.core.shards import Shard
from clipcheck.core.training import Arrays
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, Verdict
from clipcheck.judge.differences import Miss, length
from clipcheck.judge.gradients import check_replicas


def summarise(
    shards: Sequence[Shard], expected: Arrays, allowed: Mapping[str, float], verdict: Verdict, has_bits: bool = True
) -> list[GradientRecord]:
    """Set each gradient beside the expected one. `allowed` is how far apart they may be, in the 2-norm.

    The verdict's word on a parameter stands. Clear `has_bits` if the values were worked out, and not seen.
    """
    records = []
    for name, right in expected.items():
        pieces = [shard for shard in shards if shard.param == name]
        whole = _worst_replicas(pieces, right)
        factor, rest = _nearest_multiple(whole, right)
        bound = allowed[name] / length(right) if right.any() else 0.0
        copies_differ = has_bits and check_replicas((shard, shard.values) for shard in pieces).grade == OUTSIDE
        is_wrong = name in verdict.wrong if name in verdict.params else not math.hypot(factor - 1, rest) <= bound
        grade = OUTSIDE if is_wrong else BITWISE if has_bits and np.array_equal(whole, right) else BOUNDED
        digest = hashlib.blake2b(whole.tobytes(), digest_size=8).hexdigest() if has_bits and not copies_differ else ""
        records.append(
            GradientRecord(
                name=name,
                grade=grade.value,
                digest=digest,
                factor=factor,
                rest=rest,
                bound=bound,
                copies_differ=copies_differ,
                copies_error=_copies_error(pieces, whole) if copies_differ else None,
            )
        )
    return records


def _worst_replicas(shards: Iterable[Shard], right: np.ndarray) -> np.ndarray:
    """Join shards into a whole. Of the copies of an element, the furthest from the right value is kept."""
    whole, miss = np.zeros(right.shape), np.full(right.shape, -1.0)
    for shard in shards:
        if shard.values.size:
            values = shard.values.reshape(shard.within(right).shape)
            distance = np.nan_to_num(np.abs(values - shard.within(right)), nan=math.inf, posinf=math.inf)
            is_worse = distance > shard.within(miss)
            whole[shard.window] = np.where(is_worse, values, shard.within(whole))
            miss[shard.window] = np.where(is_worse, distance, shard.within(miss))
    return whole


def _copies_error(shards: Iterable[Shard], whole: np.ndarray) -> float:
    """Return the most by which a copy differs from its part of the whole, as a share of the larger of the two."""
    errors = [0.0]
    for shard in shards:
        kept, own = shard.within(whole).ravel(), shard.values.ravel()
        if size := max(length(kept), length(own)):
            errors.append(length(own - kept) / size)
    return float(np.max(errors))


def _nearest_multiple(whole: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    """Return the multiple of the right gradient that is nearest, and the norm of the rest as a share of it."""
    if not np.isfinite(whole).all():
        return math.nan, math.inf
    if not right.any():
        return 1.0, math.inf if whole.any() else 0.0
    miss = Miss.of_elements(whole, right)
    return miss.factor, miss.across / miss.reference_norm


def common_coefficient(call: Observation) -> float | None:
    """Return the median of the factors on all the elements, in the gradients' dtype.

    One element shows the factor only to within its own rounding, and which elements a rank holds depends on the layout.
    """
    shards = {(shard.param, shard.part.replica): shard for shard in call.clipped}.values()
    before = np.concatenate([np.zeros(0), *(shard.before for shard in shards)])
    after = np.concatenate([np.zeros(0), *(shard.after for shard in shards)])
    shows = np.isfinite(before) & (before != 0)
    if not shows.any():
        return None
    return float(round_to(np.median(after[shows] / before[shows]), call.expected.dtype))
