"""The same step of a job and of its reference, parameter by parameter."""

import functools
from collections import Counter
from typing import NamedTuple

import numpy as np

from clipcheck.core.floats import FORMATS
from clipcheck.recording.judging import bounds
from clipcheck.recording.judging.bounds import AMPLIFICATION, MEASURED_MULTIPLE, Differences, Graded, Precision
from clipcheck.recording.judging.model import Param
from clipcheck.recording.judging.outlines import Outline
from clipcheck.recording.judging.snapshots import Wholes


class Measured(NamedTuple):
    """How far one rounding of the weights moved each of the reference's gradients, as a share of it."""

    errors: np.ndarray
    stretches: np.ndarray
    """The same, of its norm."""


class Pair:
    """Arrays have one entry for each of the job's parameters that the reference has too. Those come first."""

    def __init__(
        self, job: Outline, reference: Outline, measured: Measured | None = None, is_later: bool = False
    ) -> None:
        self.job, self.reference, self.measured, self.is_later = job, reference, measured, is_later
        self.params = [param for param in job.model.params if param.counterpart is not None]
        self.own = np.arange(len(self.params))
        self.theirs = np.array([param.counterpart for param in self.params], int)
        self.precision = Precision.of([*job.passes, *reference.passes])
        self.sizes = job.model.sizes[self.own]
        counterparts = [reference.model.params[number] for number in self.theirs]
        self.is_placed = np.array([_are_aligned(*each) for each in zip(self.params, counterparts, strict=True)], bool)
        self.has_gradient = job.before.exists[self.own] | reference.before.exists[self.theirs]

    def names(self, mask: np.ndarray) -> tuple[str, ...]:
        """Return the names of some parameters."""
        return tuple(self.params[number].name for number in np.flatnonzero(mask))

    def matched_by_place(self) -> tuple[str, ...]:
        """Return the names of the parameters that share neither a name nor their weights with their counterparts."""
        has_other_name = [
            set(param.parts[0].names).isdisjoint(self.reference.model.params[number].parts[0].names)
            for param, number in zip(self.params, self.theirs, strict=True)
        ]
        return self.names(np.array(has_other_name, bool) & (self.weights.error > 2 * self.precision.roundoff))

    def differences(self, own: Wholes, theirs: Wholes) -> Differences:
        """Return how some of the job's tensors differ from some of the reference's."""
        return bounds.differences(own.at(self.own), theirs.at(self.theirs), self.is_placed)

    @functools.cached_property
    def weights(self) -> Differences:
        """How the weights differ."""
        return self.differences(self.job.weights, self.reference.weights)

    @functools.cached_property
    def has_weights(self) -> np.ndarray:
        """Whether both runs recorded the weights. Frozen ones are recorded only once."""
        return self.job.weights.exists[self.own] & self.reference.weights.exists[self.theirs]

    @functools.cached_property
    def drifts(self) -> np.ndarray:
        """How far earlier updates have moved the weights apart, as a share of their norm.

        Adam makes full steps out of gradients that are mere noise. Those weights have no effect, and are left out.
        """
        is_noise = self.has_gradient & (self._before.norm <= self.floors)
        return np.where(self.is_later & self.has_weights & ~is_noise, self.weights.error, 0.0)

    @functools.cached_property
    def drift_slack(self) -> float:
        """How far that can move a gradient."""
        return AMPLIFICATION * float(self.drifts.max(initial=0.0))

    @functools.cached_property
    def floors(self) -> np.ndarray:
        """How large each gradient can be before the clip, if it is zero but for rounding."""
        coarser = self.precision.roundoff / Precision.of(self.reference.passes).roundoff
        return coarser * self.reference.floors[self.theirs]

    @functools.cached_property
    def _before(self) -> Differences:
        return self.differences(self.job.before, self.reference.before)

    @functools.cached_property
    def distance(self) -> np.ndarray:
        """How far each right gradient can be from the reference's, as a share of that.

        In 16 bits, rounding turns every gradient by an angle that grows with the model's depth, so the median shows it.
        Tokens that are seen to weigh otherwise turn it by about their spread, and that must not pass for rounding.
        """
        derived, turns = self.precision.distance, self._before.turn[self._before.norm > self.floors]
        is_16_bits = self.precision.roundoff > FORMATS["fp32"].roundoff
        if self.weighs_tokens_otherwise:
            spread = float(np.abs(np.subtract(token_weights(self.job) or 1, token_weights(self.reference) or 1)).max())
            derived = min(derived, max(spread / 4, MEASURED_MULTIPLE * self.precision.roundoff))
        elif is_16_bits and turns.size and np.median(turns) <= self.precision.length:
            derived = max(derived, min(MEASURED_MULTIPLE * float(np.median(turns)), bounds.WIDEST))
        if self.drift_slack and self.precision.has_kinks:
            derived = bounds.WIDEST
        return self._at_least(derived, None if self.measured is None else self.measured.errors)

    @functools.cached_property
    def length(self) -> np.ndarray:
        """The same, of its norm."""
        return self._at_least(self.precision.length, None if self.measured is None else self.measured.stretches)

    def _at_least(self, derived: float, measured: np.ndarray | None) -> np.ndarray:
        if measured is None:
            return np.full(len(self.own), derived + self.drift_slack)
        return np.maximum(derived, MEASURED_MULTIPLE * measured[self.theirs]) + self.drift_slack

    @functools.cached_property
    def before(self) -> Graded:
        """The gradients before the clip."""
        return self.graded(self._before)

    @functools.cached_property
    def after(self) -> Graded:
        """The gradients that the optimizers consumed. They also carry the error of the coefficient."""
        found = self.differences(self.job.consumed, self.reference.consumed)
        return self.graded(found, self.coefficient_bound, self.reference.coefficient)

    def graded(self, found: Differences, slack: float = 0.0, scale: float = 1.0) -> Graded:
        """Set differences in gradients against their bounds. `scale` is the factor that the gradients carry."""
        return bounds.grade(found, self.distance + slack, self.length + slack, scale * self.floors, self.sizes)

    @functools.cached_property
    def coefficient_bound(self) -> float:
        """How far the norm and the coefficient of a right job can be from the reference's."""
        weights = np.nan_to_num(self._before.norm**2, posinf=0.0)
        moved = float(np.average(self.length, weights=weights)) if weights.any() else self.precision.length
        return moved + self.job.clip_bound + self.reference.clip_bound

    @functools.cached_property
    def weighs_tokens_otherwise(self) -> bool:
        """Whether the two runs give their tokens different weights, relative to one another."""
        own, theirs = token_weights(self.job), token_weights(self.reference)
        slack = 4 * self.precision.roundoff + 1e-4
        return own is not None and theirs is not None and not np.allclose(own, theirs, rtol=slack, atol=0)


def _are_aligned(own: Param, theirs: Param) -> bool:
    """Positions also correspond where both jobs hold the very same shards."""
    if own.is_placed and theirs.is_placed:
        return own.shape == theirs.shape
    one, other = (
        Counter((part.first.piece.shape, part.first.weight_bits) for part in each.parts) for each in (own, theirs)
    )
    return one == other


def token_weights(outline: Outline) -> tuple[float, float] | None:
    """Return the lowest and the highest weight of a token in the loss, as multiples of the mean, if they were seen."""
    seen = np.array([pair for passes in outline.passes for pair in passes.token_weights]).reshape(-1, 2)
    weights, totals = seen.T
    if not seen.size or not np.isfinite(seen).all() or totals.min() <= 0:
        return None
    mean = totals.sum() / (totals / weights).sum()
    return float(weights.min() / mean), float(weights.max() / mean)


def total_token_weight(outline: Outline | None) -> float | None:
    """Return what the weights of a rank's tokens add up to in a step, on average, if they were seen."""
    totals = []
    for passes in outline.passes if outline else ():
        if passes.token_weights:
            totals.append(sum(total for _, total in passes.token_weights) / passes.loss_scale)
    return float(np.mean(totals)) if totals else None
