"""Compares the gradients, before any clipping, with those of an unsharded copy of the model."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from clipcheck.auditing.channel import Channel
from clipcheck.auditing.inner_products import Products, RankComparison, compare_on_rank
from clipcheck.auditing.local_model import LocalModel
from clipcheck.auditing.local_params import LocalParam
from clipcheck.capture import precision
from clipcheck.core.floats import FORMATS, ROUNDOFFS, coarsest
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.shards import Shard
from clipcheck.core.verdict import CheckName, Verdict
from clipcheck.judge.tensors import MULTIPLE, Compared, compare_tensors

_ENOUGH_FOR_A_DIRECTION = 16
"""Random vectors of this many elements are nearly parallel less than once in a billion times."""


def _sketches(param: ParamLayout, products: Mapping[int, Products]) -> list[Compared]:
    def shard(rank: int, values: np.ndarray) -> Shard:
        return Shard(param.name, (rank,), param.dtype, param.parts[rank], values)

    planes = {rank: each.in_a_plane() for rank, each in products.items()}
    return [(shard(rank, got), expected) for rank, (got, expected) in planes.items()]


def _lengths(param: ParamLayout, products: Mapping[int, Products], reference_length: float) -> list[Compared]:
    """Plain shards have no known place in the whole, so only the length of all of them together is compared."""
    length = math.sqrt(sum(products[ranks[0]].miss_squared for ranks in param.copies()))
    parts = {rank: param.parts[rank]._replace(replica=()) for rank in products}
    shards = [Shard(param.name, (rank,), param.dtype, part, np.array([length])) for rank, part in parts.items()]
    return [(shard, np.array([reference_length])) for shard in shards]


class Fit(NamedTuple):
    """A gradient as a multiple of the reference's, and what is left, as a share of that multiple."""

    factor: float
    residual: float


def _fit(pairs: Sequence[Compared]) -> Fit | None:
    got, right = np.concatenate([[shard.values, expected] for shard, expected in pairs], axis=1)
    if not right.any() or not np.isfinite([got, right]).all():
        return None
    factor = float(got @ right / (right @ right))
    return Fit(factor, math.dist(got, factor * right) / math.hypot(*(factor * right)) if factor else math.inf)


class Synced:
    """The gradients that are loaded, beside the reference's. Making one is a collective."""

    def __init__(
        self,
        channel: Channel,
        params: Sequence[ParamLayout],
        model: LocalModel,
        counterparts: Mapping[LocalParam, Tensor],
        declared_dtypes: Collection[str],
        rtol: float | None,
    ) -> None:
        own = {
            name: compare_on_rank(model, name, counterparts[param], channel.size)
            for name, param in model.params.items()
        }
        of_rank = channel.gather(own, dict[str, RankComparison])
        self._pairs: dict[str, list[Compared]] = {}
        self._directed: set[str] = set()
        """The gradients whose angle to the reference's is known, and is no matter of chance."""
        self._lengths, self._sizes, dtypes = {}, {}, set()
        for param in params:
            found = {rank: each[param.name] for rank, each in enumerate(of_rank) if param.name in each}
            first = found[min(found)]
            self._lengths[param.name], self._sizes[param.name] = first.reference_length, first.reference_size
            products = {rank: each.products for rank, each in found.items() if each.products is not None}
            if not products:
                continue
            dtypes |= {param.dtype, first.reference_dtype}
            if first.has_place:
                self._pairs[param.name] = _sketches(param, products)
                if first.reference_size >= _ENOUGH_FOR_A_DIRECTION:
                    self._directed.add(param.name)
            else:
                self._pairs[param.name] = _lengths(param, products, first.reference_length)
        self.reference_length = math.hypot(*self._lengths.values())
        self.fits = {name: fit for name, pairs in self._pairs.items() if (fit := _fit(pairs))}
        self._stored = coarsest(dtypes & FORMATS.keys())
        computed = {self._stored, *(each for own in channel.gather(list(declared_dtypes), list[str]) for each in own)}
        signs = [each.came_from_16_bits for own in of_rank for each in own.values()]
        if computed.isdisjoint({"bf16", "fp16"}) and signs.count(True) > signs.count(False):
            computed.add("bf16")
        self.computed_in = max(computed, key=ROUNDOFFS.__getitem__)
        self._given_rtol = rtol

    @property
    def typical_factor(self) -> float:
        """The median multiple of the reference's that the gradients are."""
        return statistics.median([fit.factor for fit in self.fits.values()] or [1.0])

    def rtol(self, factor: float = 1.0) -> float:
        """Return how far a gradient may be from `factor` times the reference's."""
        if self._given_rtol is not None:
            return float(self._given_rtol)
        factors = [fit.factor / factor for fit in self.fits.values()]
        residuals = [fit.residual for fit in self.fits.values()]
        return precision.default_rtol(self._stored, self.computed_in, factors, residuals)

    def pairs(self, factor: float = 1.0) -> list[Compared]:
        """Return each rank's part of each gradient beside `factor` times the reference's, as sketches."""
        return [(shard, factor * expected) for pairs in self._pairs.values() for shard, expected in pairs]

    def judge(self, factor: float = 1.0) -> Verdict:
        """Make the check `synced`, against `factor` times the reference."""
        rtol, lengths = self.rtol(factor), {name: factor * length for name, length in self._lengths.items()}
        typical = factor * self.reference_length / math.sqrt(max(1, sum(self._sizes.values())))
        allowed = {}
        for name in self._pairs:
            # A gradient that is zero in theory, such as an attention key's bias, holds only its neighbours' rounding.
            roundoff = ROUNDOFFS[self.computed_in] if self._given_rtol is None else rtol**2
            if self._is_more_than_rounding(name, rtol):
                roundoff = min(roundoff, FORMATS["fp32"].roundoff)
            allowed[name] = rtol * lengths[name] + MULTIPLE * roundoff * typical * math.sqrt(self._sizes[name])
        return compare_tensors(CheckName.SYNCED, self.pairs(factor), lengths, allowed, self._stored)

    def _is_more_than_rounding(self, name: str, rtol: float) -> bool:
        """However small a gradient is, rounding neither makes it parallel to the reference's nor all zero."""
        fit = self.fits.get(name)
        return fit is not None and name in self._directed and (fit.factor == 0 or fit.residual <= rtol)

    def adds_up(self, name: str) -> bool:
        """Return whether a parameter's copies would give the reference's gradient if they were summed or averaged."""
        pairs, rtol = self._pairs.get(name, []), self.rtol()
        square = sum(expected[0] ** 2 for _, expected in pairs)
        mean = sum(shard.values[0] * expected[0] for shard, expected in pairs) / square if square else math.nan
        return any(math.isclose(mean * count, 1, rel_tol=rtol) for count in range(1, len(pairs) + 1))
