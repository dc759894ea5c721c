"""The values that ranks hold, in float64."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from clipcheck.core.floats import FORMATS
from clipcheck.core.geometry import window
from clipcheck.core.param_layout import RankLayout


def power(values: np.ndarray, p: float) -> float:
    """Return the sum of |g|^p or, for the inf norm, the largest |g|."""
    sizes = np.abs(values)
    return float(sizes.max(initial=0.0) if math.isinf(p) else (sizes**p).sum())


def root(powers: np.ndarray, p: float) -> np.ndarray:
    """Return the norms that powers give."""
    return powers if math.isinf(p) else powers ** (1 / p)


class Sample(NamedTuple):
    """What is known of all the elements, where a shard holds only the few that decide the checks."""

    positions: Sequence[int]
    """Where the sampled elements lie among the rank's own."""
    power: float
    """Of all the elements before the clip, with Partial terms added."""
    term_power: float
    """The same, of this rank's own Partial term."""
    checksum: int
    """Of all the elements after the clip."""


@dataclass(frozen=True, eq=False)
class Shard:
    """The elements of one tensor that a rank holds, or that the Partial terms of several ranks add up to."""

    param: str
    ranks: tuple[int, ...]
    dtype: str
    part: RankLayout
    values: np.ndarray
    """Flat. They are all the elements of the part, unless there is a `sample`."""
    magnitude: np.ndarray | None = None
    """Where terms were added, the sum of their sizes. Rounding errors scale with that, not with the sum."""
    terms: int = 1
    sample: Sample | None = None
    is_complex: bool = False
    """If so, `dtype` is that of the real and the imaginary parts, and `values` has both for each element in turn."""

    def position(self, index: int) -> int:
        """Return where one of the values lies among the rank's own elements."""
        if self.sample:
            return self.sample.positions[index]
        return int(index) // 2 if self.is_complex else int(index)

    def power(self, p: float) -> float:
        """Return the power of all the part's elements."""
        if self.sample:
            return self.sample.power
        return power(self.values.view(np.complex128) if self.is_complex else self.values, p)

    @property
    def window(self) -> tuple[Any, ...]:
        """The index of this shard's place in a whole tensor."""
        assert self.part.box is not None
        return window(self.part.box)

    def within(self, whole: np.ndarray) -> np.ndarray:
        """Return this shard's elements of a whole tensor. They may be a copy, so write through `window`."""
        return whole[self.window] if whole.ndim else whole


@dataclass(frozen=True, eq=False, kw_only=True)
class ClippedShard(Shard):
    """A shard of a gradient, with what a clip made of it."""

    after: np.ndarray

    @property
    def before(self) -> np.ndarray:
        """The values that the clip was given."""
        return self.values

    @property
    def replica(self) -> Hashable:
        """A key that is equal for the shards of a parameter which hold the same elements."""
        return self.part.replica

    @property
    def factor(self) -> float:
        """The factor that comes closest to what the clip did. The shard must not be all zeros."""
        return float(self.after @ self.before / (self.before @ self.before))

    @property
    def size_after(self) -> float:
        """The largest element after the clip. It is not finite if some element is not."""
        return power(self.after, math.inf)

    @property
    def is_untouched(self) -> bool:
        """Whether the clip left every element as it was."""
        return bool((self.after == self.before).all())

    def is_scaled_by(self, factor: float, rtol: float) -> bool:
        """Return whether every element was multiplied by this factor, give or take `rtol` and underflow."""
        noise = 2.0 ** FORMATS[self.dtype].lowest_exponent
        if self.magnitude is not None:
            noise += abs(factor) * self.terms * FORMATS[self.dtype].roundoff * self.magnitude.max()
        scaled = factor * self.before
        return bool((np.abs(self.after - scaled) <= noise + rtol * np.abs(scaled)).all())


def add_terms(shards: Iterable[Shard]) -> list[Shard]:
    """Join the Partial terms of each team of ranks into one shard. Other shards stay as they are."""
    teams: dict[Hashable, list[Shard]] = {}
    for shard in shards:
        teams.setdefault((shard.param, shard.part.team, shard.values.size), []).append(shard)
    return [team[0] if len(team) == 1 else _added(team) for team in teams.values()]


def _added(team: Sequence[Shard]) -> Shard:
    values = np.array([shard.values for shard in team])
    ranks = tuple(shard.ranks[0] for shard in team)
    if selects := team[0].part.selects:
        return replace(team[0], ranks=ranks, values=values.max(0) if selects == "max" else values.min(0))
    with np.errstate(invalid="ignore"):
        return replace(team[0], ranks=ranks, values=values.sum(0), magnitude=abs(values).sum(0), terms=len(team))
