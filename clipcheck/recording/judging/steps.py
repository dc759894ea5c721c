"""One recorded step on all ranks: its weights, and its gradients before and after the clip."""

import functools
import math
from typing import NamedTuple

import numpy as np

from clipcheck.core.floats import FORMATS, coarsest
from clipcheck.recording.judging.bounds import SKETCH_ROUNDINGS, TURN_ROUNDINGS, Precision, noise_floors
from clipcheck.recording.judging.model import Model
from clipcheck.recording.judging.snapshots import NORMS, Snapshot, lengths, read_snapshot

_SMALLEST_NORM = 1e-15
"""Below this, the squares of a gradient's elements underflow in fp32."""
_WHOLE_NUMBER_TOLERANCE = 5e-7


class Scaled(NamedTuple):
    """What became of each row of the gradients before the clip."""

    factor: np.ndarray
    """NaN where it does not show: the gradient is zero or tiny, or no optimizer consumed those very elements."""
    turn: np.ndarray
    """About the angle by which it turned, or 0 if rounding explains that."""
    is_untouched: np.ndarray


class Step:
    """Reads the snapshots of a step as they are needed."""

    def __init__(self, model: Model, number: int) -> None:
        self.model, self.number = model, number
        self.updates = [rank.updates[number] for rank in model.ranks]
        self.passes = [own[-1].passes for own in self.updates]
        self.skipping = [rank for rank, own in enumerate(self.updates) if all(each.is_skipped for each in own)]
        self.precision = Precision.of(self.passes)
        blocks = [block for own in self.updates for each in own for block in (each.before, each.consumed) if block]
        self._norms = tuple(dict.fromkeys([*NORMS, *(p for block in blocks for p in block.norms)]))
        self.has_known_clip = any(each.found_by == "clip" for own in self.updates for each in own)

    @functools.cached_property
    def weights(self) -> Snapshot:
        """The weights that the step started from."""
        return read_snapshot(self.model, [[each.weights for each in own] for own in self.updates])

    @functools.cached_property
    def consumed(self) -> Snapshot:
        """The gradients that the optimizers were given."""
        return read_snapshot(self.model, [[each.consumed for each in own] for own in self.updates], self._norms)

    @functools.cached_property
    def _taken(self) -> Snapshot | None:
        """The gradients as a clip found them, or None if no clip was seen."""
        blocks = [
            [each.before if each.found_by == "clip" or not self.has_known_clip else None for each in own]
            for own in self.updates
        ]
        taken = read_snapshot(self.model, blocks, self._norms)
        return taken if self.has_known_clip or self._was_clipped_by_hand(taken) else None

    @property
    def has_clip(self) -> bool:
        """Whether a clip was seen, be it a known one or one that is written by hand."""
        return self._taken is not None

    @functools.cached_property
    def before(self) -> Snapshot:
        """The gradients before the clip. Where no clip was seen, they are the consumed ones."""
        return self.consumed if self._taken is None else self._taken.completed_by(self.consumed)

    @functools.cached_property
    def dtypes(self) -> list[str]:
        """The coarsest dtype in which each parameter's gradient is held, before or after the clip."""
        found: list[set[str]] = [set() for _ in self.model.params]
        for snapshot in (self.before, self.consumed):
            for number, row in zip(*np.unique(snapshot.param, return_index=True), strict=True):
                found[number].add(snapshot.dtype(row))
        return [coarsest(each & FORMATS.keys()) for each in found]

    @functools.cached_property
    def stalled(self) -> frozenset[int]:
        """The numbers of the parameters whose gradients are sums in 16 bits that may have stopped growing."""
        found: set[int] = set()
        for slots, updates in zip(self.model.slots, self.updates, strict=True):
            own = slots[[piece for update in updates for piece in update.stalled]]
            found.update(self.model.slot_params[own[own >= 0]].tolist())
        return frozenset(found)

    @functools.cached_property
    def floors(self) -> np.ndarray:
        """How large each parameter's gradient can be before the clip, if it is zero but for rounding."""
        return noise_floors(self.model, self.before.wholes.norm, self.precision.roundoff)

    @functools.cached_property
    def scaled(self) -> Scaled:
        """What the clip did to each row of `before`."""
        return _scaled(self.before, self.consumed, self.dtypes)

    def _was_clipped_by_hand(self, taken: Snapshot) -> bool:
        """A script may also sum or divide its gradients after they were taken. That is no part of a clip."""
        if not len(taken):
            return False
        scaled = _scaled(taken, self.consumed, [self._dtype_of_all(taken)] * len(self.model.params))
        factors = scaled.factor[np.isfinite(scaled.factor)]
        slack = SKETCH_ROUNDINGS * FORMATS["fp32"].roundoff + 2 * FORMATS[self._dtype_of_all(taken)].roundoff
        is_uniform = factors.size > 0 and not scaled.turn.any() and np.ptp(factors) <= slack * factors.max()
        computes_norm = any(each.found_by == "norm" for own in self.updates for each in own)
        if not is_uniform:
            return computes_norm and not self._was_only_summed_later(taken)
        divisor = 1 / np.median(factors)
        if math.isclose(divisor, 1, rel_tol=slack):
            return computes_norm
        return 1 < divisor < math.inf and not self._is_a_divisor(float(divisor), slack)

    def _dtype_of_all(self, taken: Snapshot) -> str:
        rows = [(each, row) for each in (taken, self.consumed) for row in np.unique(each.param, return_index=True)[1]]
        return coarsest({each.dtype(row) for each, row in rows} & FORMATS.keys())

    def _is_a_divisor(self, divisor: float, slack: float) -> bool:
        """Any whole number may count tokens. A clip gives one only by chance, unless the tolerance is wide."""
        counts = {*self.model.axes.sizes.values(), len(self.model.ranks), 1}
        is_usual = round(divisor) in {one * other for one in counts for other in (1, self.passes[0].backwards)}
        return math.isclose(divisor, round(divisor), rel_tol=slack if is_usual else _WHOLE_NUMBER_TOLERANCE)

    def _was_only_summed_later(self, taken: Snapshot) -> bool:
        """Return whether copies that differed when a norm was computed, as for a log, were then simply added up."""
        rows = self.consumed.rows_in(taken)
        differs = (taken.sketch != taken.sketch[taken.first_copy]).any(1)
        own = np.flatnonzero((rows >= 0) & np.isin(self.consumed.slot, taken.slot[differs]) & self.consumed.is_first)
        got_differs = (self.consumed.sketch != self.consumed.sketch[self.consumed.first_copy]).any(1)
        own = own[~np.isin(self.consumed.slot[own], self.consumed.slot[got_differs])]  # a sum leaves them equal
        if not own.size:
            return False
        sums = np.array([taken.sketch[taken.slot == slot].sum(0, dtype=float) for slot in self.consumed.slot[own]])
        got = self.consumed.sketch[own].astype(float)
        turns = lengths(got / lengths(got)[:, None] - sums / lengths(sums)[:, None])
        return bool(np.nanmedian(turns) <= self.precision.length)


def _scaled(before: Snapshot, after: Snapshot, dtypes: list[str]) -> Scaled:
    if after is before or not len(after):
        return Scaled(np.full(len(before), 1.0 if after is before else math.nan), *np.zeros((2, len(before)), bool))
    rows = before.rows_in(after)
    sketches = after.sketch[rows]
    is_untouched = (rows >= 0) & before.has_checksum & after.has_checksum[rows]
    is_untouched &= before.checksum == after.checksum[rows]
    along = np.einsum("ij,ij->i", sketches, before.sketch, dtype=float)
    factor = np.sign(along) * after.norm[rows] / before.norm
    is_estimate = (before.doubt > 0) | (after.doubt[rows] > 0)
    factor = np.where(is_estimate, along / np.einsum("ij,ij->i", before.sketch, before.sketch, dtype=float), factor)
    factor = np.where(is_untouched, 1.0, np.where(np.isfinite(after.norm[rows]), factor, math.inf))
    sketches -= before.sketch * factor[:, None].astype(sketches.dtype)
    formats = [FORMATS[dtype] for dtype in dtypes]
    roundoffs = np.array([each.roundoff for each in formats])[before.param]
    smallest = np.array([2.0**each.lowest_exponent for each in formats])[before.param]
    # The terms of a Partial tensor are rounded one by one, and may be far larger than their sum.
    magnitude = np.maximum(before.norm, np.sqrt(before.own_powers[:, 0]) * np.where(before.team >= 0, 4, 1))
    turn = lengths(sketches) / np.abs(factor * magnitude)
    is_turned = turn > TURN_ROUNDINGS * roundoffs + SKETCH_ROUNDINGS * np.minimum(roundoffs, FORMATS["fp32"].roundoff)
    underflows = np.sqrt(before.model.slot_sizes[before.slot]) * smallest > roundoffs * after.norm[rows]
    is_hidden = (rows < 0) | ~(before.norm > _SMALLEST_NORM) | (underflows & (after.norm[rows] > 0))
    is_hidden |= magnitude > 8 * before.norm
    return Scaled(np.where(is_hidden, math.nan, factor), np.where(is_turned & ~is_hidden, turn, 0.0), is_untouched)
