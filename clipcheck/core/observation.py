"""What the ranks saw of one call of a clip. Every source hands its ranks' captures to `assemble`."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clipcheck.core.expected import Expected
from clipcheck.core.floats import FORMATS
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.scalings import ScaledPiece
from clipcheck.core.shards import ClippedShard, Shard, add_terms

ALLOWED_RAISE = "raised on the non-finite norm:"
"""A rank prints this when the clip raises where it may. Output outlives a reply, which is lost if a peer hangs."""
EARLIER_NORM = "the norm that an earlier call returned"
"""A reading lists this among what the call touched, if the caller kept that tensor and it has changed."""


class Traffic(NamedTuple):
    """How one rank communicated during one call. It is empty where the source does not measure it."""

    sent: tuple[int, ...] = ()
    """The number of elements in each collective, send or receive. Of a gather or a scatter, one rank's part counts."""
    new_groups: int = 0
    """How many process groups the call made that this rank belongs to."""


class Reading(NamedTuple):
    """What one rank saw of one call, apart from the gradients' values."""

    norm: float | None = None
    """The returned value, fully reduced. None if it was not a single number."""
    logged: float | None = None
    returned: str = ""
    """Words for what came back instead of a number."""
    returned_none: bool = False
    """Whether that was None, by which a trainer says that it hides the norm."""
    raised: str = ""
    """An exception that the case allows."""
    touched: tuple[str, ...] = ()
    """Weights and other memory that the call changed."""
    collectives: int = 0
    traffic: Traffic = Traffic()


class RankCapture(NamedTuple):
    """All that one rank recorded of one call. The gradients are None where they were hidden, or the clip raised."""

    reading: Reading
    before: Sequence[Shard] | None = None
    after: Sequence[Shard] | None = None


class FlawKind(enum.StrEnum):
    """The ways in which a clip can do more to a gradient than scale it."""

    VANISHED = "vanished"
    APPEARED = "appeared"
    RESHAPED = "reshaped"
    """It has another dtype, shape or position."""


class Flaw(NamedTuple):
    """One gradient on one rank that is no longer what the clip was given."""

    kind: FlawKind
    param: str
    rank: int
    dtype: str = ""
    shape: tuple[int, ...] = ()

    def __str__(self) -> str:
        if self.kind is FlawKind.VANISHED:
            what = "became None"
        elif self.kind is FlawKind.APPEARED:
            what = "was None, and no longer is"
        else:
            dtype = FORMATS[self.dtype].torch_name if self.dtype in FORMATS else self.dtype
            what = f"became torch.{dtype} of local shape {self.shape}"
        return f"the gradient of {self.param} on rank {self.rank} {what}"


@dataclass(frozen=True)
class Observation:
    """One call of a clip on all ranks, beside what one device gives."""

    expected: Expected
    params: Sequence[ParamLayout]
    captures: Sequence[RankCapture]
    readings: Sequence[Reading]
    before: Sequence[Shard] | None
    """The gradients with their Partial terms added, or None unless every rank showed them."""
    after: Sequence[Shard] | None
    clipped: Sequence[ClippedShard]
    """The shards that were seen both before and after the call, and have no flaw."""
    flaws: Sequence[Flaw]
    scaled: Sequence[ScaledPiece] = ()
    """A recording has these summaries, and no shards."""

    def powers(self, name: str, summed: bool) -> np.ndarray:
        """Return the power of each rank's part of a gradient before the call, with Partial terms added or not."""
        p, powers = self.expected.p, np.zeros(len(self.captures))
        if summed:
            for shard in self.before or ():
                if shard.param == name:
                    powers[list(shard.ranks)] = shard.power(p)
            return powers
        for rank, capture in enumerate(self.captures):
            for shard in capture.before or ():
                if shard.param == name:
                    powers[rank] = shard.sample.term_power if shard.sample else shard.power(p)
        return powers


def assemble(
    expected: Expected, params: Sequence[ParamLayout], captures: Sequence[RankCapture], shows_copies: bool = False
) -> Observation:
    """Join the captures of all ranks, in the order of the ranks.

    Set `shows_copies` if the gradients may be copies that were made for showing, as a trainer's are. Then it is no
    flaw if one appears or has another dtype.
    """
    before = _of_all_ranks([capture.before for capture in captures])
    after = _of_all_ranks([capture.after for capture in captures])
    flaws, clipped = [], []
    if before is not None and after is not None:
        flaws = [flaw for rank, capture in enumerate(captures) for flaw in _flaws(rank, capture, shows_copies)]
        clipped = list(_pair(before, after, flaws))
    readings = [capture.reading for capture in captures]
    return Observation(expected, params, captures, readings, before, after, clipped, flaws)


def _of_all_ranks(by_rank: Sequence[Sequence[Shard] | None]) -> list[Shard] | None:
    if any(shards is None for shards in by_rank):
        return None
    return add_terms(shard for shards in by_rank for shard in shards or ())


def _flaws(rank: int, capture: RankCapture, shows_copies: bool) -> Iterator[Flaw]:
    left = {shard.param: shard for shard in capture.after or ()}
    for given in capture.before or ():
        now = left.pop(given.param, None)
        if now is None:
            yield Flaw(FlawKind.VANISHED, given.param, rank)
            continue
        has_moved = (now.part.shape, now.part.box) != (given.part.shape, given.part.box)
        if has_moved or now.is_complex != given.is_complex or (now.dtype != given.dtype and not shows_copies):
            yield Flaw(FlawKind.RESHAPED, given.param, rank, now.dtype, now.part.shape)
    if not shows_copies:
        yield from (Flaw(FlawKind.APPEARED, name, rank) for name in left)


def _pair(before: Sequence[Shard], after: Sequence[Shard], flaws: Sequence[Flaw]) -> Iterator[ClippedShard]:
    """A clip may reduce a Partial gradient. Then each rank of the team has a copy of the sum afterwards."""
    given = {(shard.param, rank): shard for shard in before for rank in shard.ranks}
    flawed = {(flaw.param, flaw.rank) for flaw in flaws}
    for now in after:
        was = given.get((now.param, now.ranks[0]))
        if was is not None and flawed.isdisjoint((now.param, rank) for rank in was.ranks):
            yield ClippedShard(
                was.param,
                now.ranks,
                was.dtype,
                was.part,
                was.values,
                was.magnitude,
                was.terms,
                now.sample,
                was.is_complex,
                after=now.values,
            )
