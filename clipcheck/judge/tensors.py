"""Compares trained tensors with the single device's, where the elements of both are at hand."""

from collections.abc import Iterable, Mapping

import numpy as np

from clipcheck.core.floats import round_to
from clipcheck.core.shards import Shard
from clipcheck.core.training import Arrays
from clipcheck.core.verdict import CheckName, Verdict
from clipcheck.judge.differences import Differences, Miss, PieceDifference, worst_replicas
from clipcheck.judge.reference import TensorComparison, Tolerance

Compared = tuple[Shard, np.ndarray]
"""A shard, and the values that it should have."""


def with_expected(shards: Iterable[Shard], wholes: Arrays) -> list[Compared]:
    """Pair each shard with its elements of the whole tensor. Shards of other parameters are left out."""
    return [(shard, shard.within(wholes[shard.param]).ravel()) for shard in shards if shard.param in wholes]


def piece_differences(pairs: Iterable[Compared], dtype: str) -> list[PieceDifference]:
    """Return how each shard differs. It is bitwise if it equals the expected values, rounded to the dtype."""
    pieces = []
    for shard, expected in pairs:
        miss = Miss.of_elements(shard.values, expected)
        is_bitwise = np.array_equal(shard.values, round_to(expected, dtype))
        pieces.append(
            PieceDifference(shard.param, shard.ranks, shard.part.replica, miss, is_bitwise, not shard.values.any())
        )
    return pieces


def compare_tensors(
    check: CheckName, shards: Iterable[Shard], wholes: Arrays, allowed: Mapping[str, float], dtype: str
) -> Verdict:
    """Check many tensors, each by the worst replica of each shard. `allowed` is a distance in the 2-norm."""
    names, pieces = list(allowed), piece_differences(with_expected(shards, wholes), dtype)
    sizes = np.array([wholes[name].size for name in names])
    differences = Differences.of_pieces(names, worst_replicas(pieces))
    comparison = TensorComparison(names, sizes, differences, Tolerance(atol=np.array(list(allowed.values()))))
    return comparison.verdict(check, pieces, dtype)
