"""The same step of a job and of its reference, parameter by parameter."""

import dataclasses
import functools
from collections import Counter
from typing import NamedTuple

import numpy as np

from clipcheck.core.floats import FORMATS, coarsest
from clipcheck.core.precision import MEASURED_MULTIPLE, WIDEST, Precision
from clipcheck.judge.clip_history import Limit
from clipcheck.judge.differences import Differences
from clipcheck.judge.joining.model import JobParam
from clipcheck.judge.joining.snapshots import Wholes
from clipcheck.judge.outlines import StepOutline
from clipcheck.judge.reference import TensorComparison, Tolerance

_AMPLIFICATION = 64
"""A gradient is taken to change by at most this many times the share by which the weights do."""


class Sensitivity(NamedTuple):
    """How far one rounding of the weights moved each of the reference's gradients."""

    errors: np.ndarray
    """The distance, as a share of the gradient's norm."""
    norm_errors: np.ndarray
    """The relative change in that norm."""


class StepPair:
    """One step of a job beside its reference's.

    Arrays have one entry for each of the job's parameters that the reference has too. Those come first in the job.
    """

    def __init__(
        self,
        job: StepOutline,
        reference: StepOutline,
        is_later: bool = False,
        sensitivity: Sensitivity | None = None,
        reference_limit: Limit | None = None,
    ) -> None:
        """`is_later` says that earlier updates may have moved the weights apart."""
        self.job, self.reference, self.is_later = job, reference, is_later
        self.sensitivity, self.reference_limit = sensitivity, reference_limit
        self.params = [param for param in job.model.params if param.counterpart is not None]
        self.in_job = np.arange(len(self.params))
        self.in_reference = np.array([param.counterpart for param in self.params], int)
        counterparts = [reference.model.params[number] for number in self.in_reference]
        stored = coarsest({param.piece.dtype for param in (*self.params, *counterparts)} & FORMATS.keys())
        all_passes = [*job.passes, *reference.passes]
        has_float8 = any(passes.has_float8 for passes in all_passes)
        self.precision = dataclasses.replace(Precision.of(all_passes, stored), has_float8=has_float8)
        self.sizes = job.model.sizes[self.in_job]
        self.is_placed = np.array(list(map(_are_aligned, self.params, counterparts)), bool)
        self.has_gradient = job.before.exists[self.in_job] | reference.before.exists[self.in_reference]
        self.reduces_inside = job.reduced_inside[self.in_job] | reference.reduced_inside[self.in_reference]

    def names(self, mask: np.ndarray) -> tuple[str, ...]:
        """Return the names of some parameters."""
        return self.job.model.names(np.flatnonzero(mask))

    def matched_by_place(self) -> tuple[str, ...]:
        """Return the names of the parameters that share neither a name nor their weights with their counterparts."""
        has_other_name = [
            set(param.parts[0].names).isdisjoint(self.reference.model.params[number].parts[0].names)
            for param, number in zip(self.params, self.in_reference, strict=True)
        ]
        return self.names(np.array(has_other_name, bool) & (self.weights.error > 2 * self.precision.roundoff))

    def _differences(self, job: Wholes, reference: Wholes) -> Differences:
        return Differences.of_summaries(job.at(self.in_job), reference.at(self.in_reference), self.is_placed)

    @functools.cached_property
    def weights(self) -> Differences:
        """How the weights differ."""
        return self._differences(self.job.weights, self.reference.weights)

    @functools.cached_property
    def has_weights(self) -> np.ndarray:
        """Whether both runs recorded the weights. Frozen ones are recorded only once."""
        return self.job.weights.exists[self.in_job] & self.reference.weights.exists[self.in_reference]

    @functools.cached_property
    def drifts(self) -> np.ndarray:
        """How far earlier updates have moved the weights apart, as a share of their norm.

        Adam makes full steps out of gradients that are mere noise. Those weights have no effect, and are left out.
        """
        is_noise = self.has_gradient & (self._before.reference_norm <= self._atol)
        return np.where(self.is_later & self.has_weights & ~is_noise, self.weights.error, 0.0)

    @functools.cached_property
    def drift_slack(self) -> float:
        """How far the drift of the weights can move a gradient, as a share of it."""
        return _AMPLIFICATION * float(self.drifts.max(initial=0.0))

    @functools.cached_property
    def _atol(self) -> np.ndarray:
        coarser = self.precision.roundoff / Precision.of(self.reference.passes).roundoff
        return coarser * self.reference.atol[self.in_reference]

    @functools.cached_property
    def _before(self) -> Differences:
        return self._gradient_differences(self.job.before, self.reference.before)

    def _gradient_differences(self, job: Wholes, reference: Wholes) -> Differences:
        """An optimizer that reduces the gradients may sum them or average them, so only its update shows a factor."""
        differences = self._differences(job, reference)
        ratios = differences.norm_ratio[self.reduces_inside & (differences.reference_norm > self._atol)]
        if not ratios.size or not 0 < (ratio := float(np.median(ratios))) < np.inf:
            return differences
        factors = np.ones(len(job.norm))
        factors[self.in_job[self.reduces_inside]] = 1 / ratio
        return self._differences(job._replace(norm=job.norm * factors, sketch=job.sketch * factors[:, None]), reference)

    @functools.cached_property
    def rtol(self) -> np.ndarray:
        """The allowed distance of each gradient from the reference's, as a share of that.

        Tokens that are seen to weigh otherwise turn it by about their spread, and that must not pass for rounding.
        """
        precision = self.precision
        rtol = precision.measured_rtol(self._before.angle[self._before.reference_norm > self._atol])
        if self.weighs_tokens_otherwise and not precision.has_float8:
            spread = float(np.abs(np.subtract(token_weights(self.job) or 1, token_weights(self.reference) or 1)).max())
            rtol = min(precision.rtol, max(spread / 4, MEASURED_MULTIPLE * precision.roundoff))
        if self.drift_slack and not precision.is_smooth:
            rtol = WIDEST
        return self._at_least(rtol, self.sensitivity.errors if self.sensitivity else None)

    def norm_rtol(self, derived: float) -> np.ndarray:
        """Return a derived relative error in each gradient's norm, raised by what was measured and by the drift."""
        return self._at_least(derived, self.sensitivity.norm_errors if self.sensitivity else None)

    def _at_least(self, derived: float, measured: np.ndarray | None) -> np.ndarray:
        if measured is None:
            return np.full(len(self.params), derived + self.drift_slack)
        return np.maximum(derived, MEASURED_MULTIPLE * measured[self.in_reference]) + self.drift_slack

    @functools.cached_property
    def before(self) -> TensorComparison:
        """The gradients before the clip."""
        return self._compared(self._before, 0.0, 1.0)

    @functools.cached_property
    def after(self) -> TensorComparison:
        """The gradients that the optimizers consumed. They also carry the error of the coefficient."""
        differences = self._gradient_differences(self.job.consumed, self.reference.consumed)
        return self._compared(differences, self.coefficient_bound, self.reference.coefficient)

    def _compared(self, differences: Differences, slack: float, coefficient: float) -> TensorComparison:
        atol, norm_rtol = coefficient * self._atol, self.norm_rtol(self.precision.norm_rtol)
        tolerance = Tolerance(self.rtol + slack, norm_rtol + slack, atol, self.precision.zero_atol(atol, self.sizes))
        return TensorComparison([param.name for param in self.params], self.sizes, differences, tolerance)

    @functools.cached_property
    def is_telling(self) -> np.ndarray:
        """Whether each parameter has a gradient that is more than noise."""
        return self.has_gradient & ~self.before.is_noise

    @functools.cached_property
    def coefficient_bound(self) -> float:
        """How far the norm and the coefficient of a right job can be from the reference's."""
        moved, weights = self.precision.half_digits, np.nan_to_num(self._before.reference_norm**2, posinf=0.0)
        if weights.any():
            moved = float(np.average(self.norm_rtol(moved), weights=weights))
        return moved + self.job.clip_bound + self.reference.clip_bound

    @property
    def token_rtol(self) -> float:
        """How far rounding can take the weight of a token."""
        return 4 * self.precision.roundoff + 1e-4

    @functools.cached_property
    def weighs_tokens_otherwise(self) -> bool:
        """Whether the two runs give their tokens different weights, relative to one another."""
        ours, theirs = token_weights(self.job), token_weights(self.reference)
        return ours is not None and theirs is not None and not np.allclose(ours, theirs, rtol=self.token_rtol, atol=0)


def _are_aligned(ours: JobParam, theirs: JobParam) -> bool:
    """Return whether the elements' positions correspond. They also do where both jobs hold the very same shards."""
    if ours.is_placed and theirs.is_placed:
        return ours.shape == theirs.shape
    one, other = (
        Counter((part.first.piece.shape, part.first.weight_bits) for part in param.parts) for param in (ours, theirs)
    )
    return one == other


def token_weights(outline: StepOutline) -> tuple[float, float] | None:
    """Return the lowest and the highest weight of a token in the loss, as multiples of the mean, if they were seen."""
    seen = np.array([pair for passes in outline.passes for pair in passes.token_weights]).reshape(-1, 2)
    weights, totals = seen.T
    if not seen.size or not np.isfinite(seen).all() or totals.min() <= 0:
        return None
    mean = totals.sum() / (totals / weights).sum()
    return float(weights.min() / mean), float(weights.max() / mean)


def total_token_weight(outline: StepOutline | None) -> float | None:
    """Return what the weights of a rank's tokens add up to in a step, on average, if they were seen."""
    totals = []
    for passes in outline.passes if outline else ():
        if passes.token_weights:
            totals.append(sum(total for _, total in passes.token_weights) / passes.loss_scale)
    return float(np.mean(totals)) if totals else None
