"""One recorded step on all ranks: its weights, and its gradients before and after the clip."""

import functools
import itertools
import math
from collections.abc import Collection
from typing import Literal, NamedTuple

import numpy as np

from clipcheck.core.floats import FORMATS, coarsest
from clipcheck.core.precision import Precision, noise_floors
from clipcheck.core.recording_format import NORMS, Group
from clipcheck.judge.joining.contributions import Contributions, accumulating, is_finite
from clipcheck.judge.joining.model import JobModel
from clipcheck.judge.joining.replicas import Replicas, compare_replicas
from clipcheck.judge.joining.sketches import dot_products, in_chunks, lengths
from clipcheck.judge.joining.snapshots import (
    ANGLE_ROUNDINGS,
    SKETCH_ROUNDINGS,
    SKETCH_RTOL,
    JobSnapshot,
    read_snapshot,
)
from clipcheck.judge.joining.tokens import Tokens
from clipcheck.judge.joining.weighing import Additions, Weighing

_SMALLEST_NORM = 1e-15
"""Below this, the squares of a gradient's elements underflow in fp32."""
_WHOLE_NUMBER_TOLERANCE = 5e-7

Rounding = Literal["usual", "worst", "none"]
"""How much of a norm's rounding in 16 bits is allowed for."""


class Scalings(NamedTuple):
    """What became of each row of the gradients before the clip."""

    factor: np.ndarray
    """NaN where it does not show: the gradient is zero or tiny, or no optimizer consumed those very elements."""
    angle: np.ndarray
    """About the angle by which it turned, or 0 if rounding explains that."""
    is_untouched: np.ndarray


class RecordedStep:
    """One step of a recorded job. Its snapshots are read as they are needed."""

    def __init__(
        self,
        model: JobModel,
        number: int,
        is_first: bool = False,
        may_be_unclipped: Collection[int] | None = None,
        rounding: Rounding = "usual",
    ) -> None:
        """`may_be_unclipped` holds the parameters that the reference, if any, leaves out of its clip."""
        self.model, self.number, self.is_first = model, number, is_first
        self.may_be_unclipped, self.rounding = may_be_unclipped, rounding
        self.updates = [rank.updates[number] for rank in model.ranks]
        self.passes = [updates[-1].passes for updates in self.updates]
        self.precision = Precision.of(self.passes)
        self._found_by: set[str] = set()
        norms = dict.fromkeys(NORMS)
        for update in itertools.chain.from_iterable(self.updates):
            self._found_by.add(update.found_by)
            for block in filter(None, (update.before, update.consumed)):
                norms |= dict.fromkeys(block.norms)
        self._norms = tuple(norms)
        self.has_known_clip = "clip" in self._found_by
        self.is_probe = self.updates[0][0].is_probe
        self.exchanged = np.array([sum(update.exchanged for update in updates) for updates in self.updates])
        """How many elements each rank gave to collectives inside its updates."""

    @functools.cached_property
    def skipping(self) -> list[int]:
        """The ranks that made no update. Without a GradScaler, they went on to further passes while the others did."""
        skipping = [rank for rank, updates in enumerate(self.updates) if all(update.is_skipped for update in updates)]
        counts, stages = [passes.backwards for passes in self.passes], self.model.axes.stages
        if skipping or len(set(zip(stages, counts, strict=True))) == len(set(stages)) or not min(counts):
            return skipping
        window = min(counts)
        for rank in self.model.ranks:
            if not all(is_finite(rank, lines) for lines in accumulating(rank, self.number)[:window]):
                return [number for number, count in enumerate(counts) if count >= 2 * window]
        return []

    @functools.cached_property
    def weights(self) -> JobSnapshot:
        """The weights that the step started from."""
        return read_snapshot(self.model, [[update.weights for update in updates] for updates in self.updates])

    @functools.cached_property
    def updated(self) -> JobSnapshot:
        """The weights that it ended with."""
        return read_snapshot(self.model, [[update.updated for update in updates] for updates in self.updates])

    @functools.cached_property
    def groups(self) -> list[Group]:
        """Each parameter's group in its optimizer, on the last rank that updates it."""
        groups = [Group(())] * len(self.model.params)
        for slots, updates in zip(self.model.slots, self.updates, strict=True):
            for group in (group for update in updates for group in update.groups):
                held = slots[list(group.pieces)]
                for number in self.model.slot_params[held[held >= 0]].tolist():
                    groups[number] = group
        return groups

    @property
    def ruins_weights(self) -> bool:
        """Whether its update made a weight NaN or infinite."""
        before = self.weights.wholes.norm[self.updated.wholes.exists]
        return bool(np.isfinite(before).all() and not np.isfinite(self.updated.wholes.norm).all())

    @property
    def loss_scale(self) -> float:
        """The largest that a rank applied."""
        return max(passes.loss_scale for passes in self.passes)

    @functools.cached_property
    def handed_over(self) -> JobSnapshot:
        """The gradients as each rank's optimizers were given them."""
        return read_snapshot(
            self.model, [[update.consumed for update in updates] for updates in self.updates], self._norms
        )

    @functools.cached_property
    def reduced_inside(self) -> np.ndarray:
        """Whether the optimizers made equal weights out of each parameter's unequal gradients.

        Rounding can do that for a few, so it counts only for all, or with collectives inside the update.
        """
        numbers, updated = np.arange(len(self.model.params)), self.updated
        differs = np.isin(numbers, compare_replicas(self.handed_over, self.precision.rtol).params)
        parts = np.isin(numbers, updated.param[updated.checksum != updated.checksum[updated.first_replica]])
        stays_equal = differs & updated.wholes.exists & ~parts
        if self.exchanged.all() or not stays_equal.any():
            return stays_equal
        has_moved = updated.wholes.checksum != self.weights.wholes.checksum
        return stays_equal & np.array_equal(stays_equal, differs) & has_moved[differs].any()

    @functools.cached_property
    def consumed(self) -> JobSnapshot:
        """The gradients that the optimizers used. Where they reduce them, that is taken to be to their mean."""
        return self.handed_over.averaged(self.reduced_inside) if self.reduced_inside.any() else self.handed_over

    @functools.cached_property
    def _seen(self) -> JobSnapshot | None:
        """The gradients as a clip found them, or None if no clip was seen."""
        blocks = [
            [update.before if update.found_by == "clip" or not self.has_known_clip else None for update in updates]
            for updates in self.updates
        ]
        taken = read_snapshot(self.model, blocks, self._norms)
        if self.reduced_inside.any():  # a rank may measure its own gradients, but not clip them
            calls = [call for updates in self.updates for update in updates for call in update.clips]
            factors = _scaled(taken, self.handed_over, [self._dtype_of_all(taken)] * len(self.model.params)).factor
            is_clipped = (
                any(call.max_norm != math.inf for call in calls) or np.ptp(np.nan_to_num(factors, nan=1)) > 0.05
            )
            return taken if is_clipped and (self.has_known_clip or "norm" in self._found_by) else None
        return taken if self.has_known_clip or self._was_clipped_by_hand(taken) else None

    @functools.cached_property
    def unseen_coefficient(self) -> float | None:
        """The factor of a hand-written clip that showed no moment at which to take its gradients, if there is one.

        The contributions still show it: they all count less than in a mean, and by no number that a step divides by.
        """
        if self._seen is not None or self.reduced_inside.any() or not self.contributions.were_recorded:
            return None
        weighing = self._consumed_weighing
        total = Tokens(weighing).total
        if total is None or not 0 < total < 1 or not all(weighting.is_even for weighting in weighing.weightings):
            return None
        slack = float(np.median(weighing.factor_rtol[weighing.is_explained]))
        shares = (total, weighing.usual_factor, weighing.usual_factor * self.contributions.data_ranks)
        return None if any(self._is_a_divisor(1 / share, slack, is_any_count=False) for share in shares) else total

    @functools.cached_property
    def _taken(self) -> JobSnapshot | None:
        """The gradients before the clip, or None if the job shows no clip."""
        return self._seen if self.unseen_coefficient is None else self.consumed.times(1 / self.unseen_coefficient)

    @functools.cached_property
    def contributions(self) -> Contributions:
        """What its backward passes gave each parameter."""
        return Contributions(self.model, self.number)

    @functools.cached_property
    def usual_passes(self) -> int:
        """The most backward passes that a rank made in the recorded step before this one, or 0."""
        earlier = max((number for number in self.model.recording.steps if number < self.number), default=None)
        return 0 if earlier is None else max(rank.updates[earlier][-1].passes.backwards for rank in self.model.ranks)

    @functools.cached_property
    def _additions(self) -> Additions:
        """An optimizer that made no update in the step before may still have that step's contributions."""
        allowed, left_over = [self.contributions.asked, self.weights.wholes.sketch], []
        if np.any(self.contributions.were_recorded) and all(
            self.number - 1 in rank.updates for rank in self.model.ranks
        ):
            earlier = RecordedStep(self.model, self.number - 1)
            left_over = [earlier.handed_over.wholes.sketch]
            waited = self.weights.exists & ~earlier.weights.exists
            if waited.any() and not earlier.skipping:
                allowed.append(earlier.contributions.totals * waited[:, None])
        sketches = (np.array(kind).reshape(-1, *allowed[0].shape) for kind in (allowed, left_over))
        return Additions(*(np.where(np.isfinite(kind), kind, 0.0) for kind in sketches))

    def weigh(self, gradients: JobSnapshot, chosen: np.ndarray) -> Weighing:
        """Return how the contributions count in some gradients, for the parameters that a mask selects."""
        repeat_rtol = max(ANGLE_ROUNDINGS * self.precision.roundoff, math.sqrt(FORMATS["fp32"].roundoff))
        chosen = chosen & self.contributions.were_recorded
        return Weighing(
            self.contributions, gradients.wholes.sketch, chosen, gradients.roundoffs, self._additions, repeat_rtol
        )

    @functools.cached_property
    def _consumed_weighing(self) -> Weighing:
        return self.weigh(self.consumed, ~np.isin(np.arange(len(self.model.params)), self.consumed_replicas.params))

    @functools.cached_property
    def weighing(self) -> Weighing:
        """How the contributions count in the gradients before the clip, apart from those whose replicas differ."""
        if self._taken is None:
            return self._consumed_weighing
        return self.weigh(self.before, ~np.isin(np.arange(len(self.model.params)), self.replicas.params))

    @functools.cached_property
    def tokens(self) -> Tokens:
        """How its tokens count."""
        return Tokens(self.weighing)

    @property
    def has_clip(self) -> bool:
        """Whether a clip was seen, be it a known one or one that is written by hand."""
        return self._taken is not None

    @functools.cached_property
    def before(self) -> JobSnapshot:
        """The gradients before the clip. Where no clip was seen, they are the consumed ones."""
        return self.consumed if self._taken is None else self._taken.completed_by(self.consumed)

    @functools.cached_property
    def dtypes(self) -> list[str]:
        """The coarsest dtype in which each parameter's gradient is held, before or after the clip."""
        dtypes: list[set[str]] = [set() for _ in self.model.params]
        for snapshot in (self.before, self.consumed):
            for number, row in snapshot.first_rows:
                dtypes[number].add(snapshot.dtype(row))
        return [coarsest(held_in & FORMATS.keys()) for held_in in dtypes]

    @functools.cached_property
    def stalled(self) -> frozenset[int]:
        """The numbers of the parameters whose gradients are sums in 16 bits that may have stopped growing."""
        stalled: set[int] = set()
        for slots, updates in zip(self.model.slots, self.updates, strict=True):
            stalled_slots = slots[[piece for update in updates for piece in update.stalled]]
            stalled.update(self.model.slot_params[stalled_slots[stalled_slots >= 0]].tolist())
        return frozenset(stalled)

    @functools.cached_property
    def atol(self) -> np.ndarray:
        """How large each parameter's gradient can be before the clip, if it is zero but for rounding."""
        shapes = [(param.name, param.shape) for param in self.model.params]
        return noise_floors(shapes, self.model.sizes, self.before.wholes.norm, self.precision.roundoff)

    @functools.cached_property
    def replicas(self) -> Replicas:
        """How the replicas of the gradients differ before the clip."""
        return compare_replicas(self.before, self.precision.rtol, self.atol)

    @functools.cached_property
    def consumed_replicas(self) -> Replicas:
        """How the replicas of the consumed gradients differ."""
        return compare_replicas(self.consumed, self.precision.rtol)

    @functools.cached_property
    def is_summed_after_the_clip(self) -> bool:
        """Whether the replicas that differ before the clip are equal when the optimizers get them."""
        apart = self.replicas.params
        return self.has_clip and apart.size > 0 and not np.isin(apart, self.consumed_replicas.params).any()

    @functools.cached_property
    def scaled(self) -> Scalings:
        """What the clip did to each row of `before`."""
        return _scaled(self.before, self.consumed, self.dtypes)

    @functools.cached_property
    def clip_value(self) -> float | None:
        """The limit of torch's clip by value, if every rank has brought its largest elements down to just that."""
        limits = {updates[0].clip_value for updates in self.updates}
        before, rows = self.before, self.before.rows_in(self.consumed)
        if (limit := limits.pop()) is None or limits or (before.team >= 0).any() or (rows < 0).any():
            return None
        largest = [snapshot.powers[:, snapshot.norms.index(math.inf)] for snapshot in (before, self.consumed)]
        rtol = 2 * before.roundoffs.max(initial=0.0)
        return limit if np.allclose(np.minimum(largest[0], limit), largest[1][rows], rtol, atol=0) else None

    def _was_clipped_by_hand(self, taken: JobSnapshot) -> bool:
        """Return whether what became of the gradients was a clip. A script may also just sum or divide them."""
        if not len(taken):
            return False
        scaled = _scaled(taken, self.consumed, [self._dtype_of_all(taken)] * len(self.model.params))
        factors = scaled.factor[np.isfinite(scaled.factor)]
        slack = SKETCH_RTOL + 2 * FORMATS[self._dtype_of_all(taken)].roundoff
        is_uniform = factors.size > 0 and not scaled.angle.any() and np.ptp(factors) <= slack * factors.max()
        computes_norm = "norm" in self._found_by
        if not is_uniform:
            return computes_norm and not self._was_only_summed_later(taken)
        divisor = 1 / np.median(factors)
        if math.isclose(divisor, 1, rel_tol=slack):
            return computes_norm
        is_probed_norm = self.is_probe and computes_norm  # so large a divisor is near a whole number by chance
        return 1 < divisor < math.inf and not self._is_a_divisor(float(divisor), slack, not is_probed_norm)

    def _dtype_of_all(self, taken: JobSnapshot) -> str:
        dtypes: set[str] = set()
        for snapshot in (taken, self.consumed):
            dtypes.update(snapshot.dtype(row) for _, row in snapshot.first_rows)
        return coarsest(dtypes & FORMATS.keys())

    def _is_a_divisor(self, divisor: float, slack: float, is_any_count: bool = True) -> bool:
        """Return whether the gradients were divided by an integer, such as a token count, and not clipped."""
        counts = {*self.model.axes.sizes.values(), len(self.model.ranks), 1}
        is_usual = round(divisor) in {one * other for one in counts for other in (1, self.passes[0].backwards)}
        rtol = slack if is_usual else _WHOLE_NUMBER_TOLERANCE
        return (is_usual or is_any_count) and math.isclose(divisor, round(divisor), rel_tol=rtol)

    def _was_only_summed_later(self, taken: JobSnapshot) -> bool:
        """Return whether replicas that differed when a norm was computed, as for a log, were then simply added up."""
        consumed = self.consumed
        differed, differs = (
            snapshot.slot[snapshot.distances_from_first(np.flatnonzero(~snapshot.is_first)) != 0]
            for snapshot in (taken, consumed)
        )
        is_summed = np.isin(consumed.slot, differed) & ~np.isin(consumed.slot, differs)  # a sum leaves them equal
        summed = np.flatnonzero(is_summed & consumed.is_first & (consumed.rows_in(taken) >= 0))
        if not summed.size:
            return False
        summed = summed[np.argsort(consumed.slot[summed])]
        terms = np.flatnonzero(np.isin(taken.slot, consumed.slot[summed]))
        sums = taken.sketches.sums(terms, np.searchsorted(consumed.slot[summed], taken.slot[terms]), len(summed))
        got = consumed.sketches[summed]
        angles = lengths(got / lengths(got)[:, None] - sums / lengths(sums)[:, None])
        return bool(np.nanmedian(angles) <= self.precision.half_digits)


def _scaled(before: JobSnapshot, after: JobSnapshot, dtypes: list[str]) -> Scalings:
    """Return the factor and the angle that take each row of one snapshot to its like in another."""
    if after is before or not len(after):
        return Scalings(np.full(len(before), 1.0 if after is before else math.nan), *np.zeros((2, len(before)), bool))
    rows = before.rows_in(after)
    is_untouched = (rows >= 0) & before.has_checksum & after.has_checksum[rows]
    is_untouched &= before.checksum == after.checksum[rows]
    is_estimate = (before.doubt > 0) | (after.doubt[rows] > 0)
    factor, rest = np.where(is_untouched, 1.0, after.norm[rows] / before.norm), np.zeros(len(before))
    for chunk in in_chunks(np.flatnonzero(~is_untouched)):
        earlier, later = before.sketches[chunk], after.sketches[rows[chunk]]
        along = dot_products(later, earlier)
        fitted = np.where(is_estimate[chunk], along / dot_products(earlier, earlier), np.sign(along) * factor[chunk])
        factor[chunk] = np.where(np.isfinite(after.norm[rows[chunk]]), fitted, math.inf)
        earlier *= factor[chunk, None]
        later -= earlier
        rest[chunk] = lengths(later)
    formats = [FORMATS[dtype] for dtype in dtypes]
    roundoffs = np.array([format.roundoff for format in formats])[before.param]
    smallest = np.array([2.0**format.lowest_exponent for format in formats])[before.param]
    # The terms of a Partial tensor are rounded one by one, and may be far larger than their sum.
    magnitude = np.maximum(before.norm, np.sqrt(before.own_powers[:, 0]) * np.where(before.team >= 0, 4, 1))
    angle = rest / np.abs(factor * magnitude)
    is_turned = angle > ANGLE_ROUNDINGS * roundoffs + SKETCH_ROUNDINGS * np.minimum(roundoffs, FORMATS["fp32"].roundoff)
    underflows = np.sqrt(before.model.slot_sizes[before.slot]) * smallest > roundoffs * after.norm[rows]
    is_hidden = (rows < 0) | ~(before.norm > _SMALLEST_NORM) | (underflows & (after.norm[rows] > 0))
    is_hidden |= magnitude > 8 * before.norm
    return Scalings(np.where(is_hidden, math.nan, factor), np.where(is_turned & ~is_hidden, angle, 0.0), is_untouched)
