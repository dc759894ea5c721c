"""Finds the weight of each microbatch and rank in the gradients of one step.

A parameter's gradient should be a factor times the sum of its contributions. Those that are not are fitted together,
each as its own factor times one weighting of the cells, by Gauss-Newton. That is repeated on whatever it leaves.

- A weighting explains a gradient only if it leaves no more than rounding does.
- It is fitted only to at least twice as many numbers as it has weights, so it cannot explain just anything.
- It is uneven only if some weight is further from the rest than rounding, and its own standard error, allow.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clipcheck.core.floats import FORMATS
from clipcheck.core.pieces import SIDE
from clipcheck.core.precision import WIDEST
from clipcheck.judge.joining.contributions import Contributions
from clipcheck.judge.joining.snapshots import SKETCH_RTOL

_FEW_ELEMENTS = 8
_MOST_WEIGHTINGS, _MOST_POOLED, _ITERATIONS = 6, 200, 8
_STANDARD_ERRORS = 3
"""They follow from the most that rounding may leave, which is several times what it does."""
_WEIGHT_ROUNDINGS, _LEAST_TOLERANCE = 4, 1e-4


class Additions(NamedTuple):
    """The sketches of what else a gradient may hold, by kind and parameter."""

    allowed: np.ndarray
    """Such as the weights, for a weight decay that is added by hand."""
    left_over: np.ndarray
    """The gradients of the step before."""


@dataclass(frozen=True, eq=False)
class Weighting:
    """How the cells count in the gradients of some parameters."""

    params: np.ndarray
    cells: np.ndarray
    """By microbatch and rank, as a multiple of the usual weight. It is NaN where those parameters got nothing."""
    tolerance: np.ndarray
    kept: np.ndarray | None = None
    """By microbatch, the further weight of a rank's contributions in the shards that it keeps, if that was needed."""

    @property
    def is_zero(self) -> np.ndarray:
        """Whether each cell is surely left out."""
        return (np.abs(self.cells) <= self.tolerance) & (self.tolerance < 0.5)

    @property
    def lacking_rows(self) -> np.ndarray:
        """Whether each microbatch is left out on some rank."""
        return self.is_zero.sum(1) > 0

    def is_even_but_for(self, left_out: np.ndarray) -> bool:
        """Return whether the other cells all count the same."""
        return self.kept is None and not (np.abs(self.cells - 1) > self.tolerance)[~left_out].any()

    @property
    def is_even(self) -> bool:
        """Whether every cell counts the same."""
        return self.is_even_but_for(np.zeros(self.cells.shape, bool))


class Weighing:
    """The weightings of one step. Arrays have an entry for each parameter."""

    def __init__(
        self,
        contributions: Contributions,
        gradients: np.ndarray,
        is_wanted: np.ndarray,
        roundoff: np.ndarray,
        additions: Additions,
        repeat_rtol: float,
    ) -> None:
        """`gradients` are sketches, and `roundoff` is that of the dtype in which each is held."""
        self.contributions, self._gradients, self._additions = contributions, gradients, additions
        count = len(gradients)
        self.is_weighed = is_wanted & np.isfinite(gradients).all(1) & gradients.any(1)
        self._roundoff = np.maximum(roundoff, contributions.roundoff)
        self._dims = np.minimum(contributions.model.sizes, SIDE * SIDE)
        self.repeats, self.shared_repeats = np.ones(count, int), np.ones(count, int)
        for number in np.flatnonzero(self.is_weighed).tolist():
            self.repeats[number], self.shared_repeats[number] = contributions.merge_repeats(number, repeat_rtol)

        self.factors, self.factor_rtol = np.full(count, np.nan), np.full(count, np.inf)
        """The weight of a usual cell in each gradient, and how well that is known."""
        self.is_explained, self.has_additions, self.is_stale = np.zeros((3, count), bool)
        self._errors = np.full(count, np.nan)
        """What the contributions leave of each explained gradient, as a share of it."""
        self._is_held_in_32_bits = (roundoff > 0) & (roundoff <= FORMATS["fp32"].roundoff)
        self.weightings: list[Weighting] = []
        self.is_blurred = False
        """Whether rounding could hide a dropped or doubled cell in gradients that look even."""
        self._weigh()
        self._roundoff = np.maximum(self._roundoff, FORMATS["bf16"].roundoff * ~self.is_explained)
        self._weigh()  # a job may also round to 16 bits for a collective
        if self.has_additions.any() or not all(weighting.is_even for weighting in self.weightings):
            self.factor_rtol[self._dims <= _FEW_ELEMENTS] = np.inf

    @property
    def unexplained(self) -> np.ndarray:
        """Whether each gradient holds something that is no contribution."""
        return self.is_weighed & ~self.is_explained

    @property
    def is_rounded_to_16_bits(self) -> bool:
        """Whether gradients that are held in fp32 are as far from their contributions as sums in 16 bits are."""
        is_telling = self.is_explained & self._is_held_in_32_bits & (self._dims > _FEW_ELEMENTS) & (self.repeats == 1)
        is_even = all(weighting.is_even for weighting in self.weightings)
        return is_even and is_telling.any() and np.median(self._errors[is_telling]) > FORMATS["fp16"].roundoff / 8

    @functools.cached_property
    def _usual_factor(self) -> float:
        totals = self.contributions.totals
        is_telling = self.is_weighed & totals.any(1)
        sizes = [np.linalg.norm(sketches[is_telling], axis=1) for sketches in (self._gradients, totals)]
        return float(np.median(sizes[0] / sizes[1])) if is_telling.any() else 0.0

    def _noise(self, number: int) -> float:
        """Return the most that rounding leaves of a gradient's sketch. Each addition rounds a partial sum."""
        given, roundoff = self.contributions, self._roundoff[number]
        rtol = min(2 * roundoff * np.sqrt(given.terms[number] + 4), WIDEST) + 4 * SKETCH_RTOL
        size = max(np.linalg.norm(self._gradients[number]), self._usual_factor * SIDE * np.sqrt(given.power[number]))
        underflow = 0.0
        if roundoff == FORMATS["fp16"].roundoff:
            elements = given.model.sizes[number] * given.terms[number]
            underflow = 2.0 ** FORMATS["fp16"].lowest_exponent * SIDE * np.sqrt(elements)
        return float(rtol * size + underflow)

    def _features(self, number: int, with_kept: bool) -> np.ndarray:
        given = self.contributions
        return np.vstack([given.sketches[number], *([given.kept[number]] if with_kept else [])]).astype(float)

    def _weigh(self) -> None:
        if not self.unexplained.any():
            return
        even = self.contributions.even
        explained = self._take(np.flatnonzero(self.unexplained), even)
        if explained.size:
            telling = explained[(self.repeats[explained] == 1) & ~self.has_additions[explained]]
            fitted = self._fit(telling, with_kept=False, iterations=1)
            weighting = self._weighting(explained, *fitted) if fitted else None
            if fitted and weighting and not weighting.is_even:
                candidates = np.union1d(explained, np.flatnonzero(self.unexplained))
                explained = self._take(candidates, fitted[0] / self._level(explained, fitted[0]))
                weighting = self._weighting(explained, *fitted)
            else:
                if weighting and not self.weightings:
                    self.is_blurred = bool(np.median(weighting.tolerance) >= 1)
                weighting = self._weighting(explained, even, np.zeros((len(even), len(even))))
            self.weightings.append(weighting)
        for _ in range(_MOST_WEIGHTINGS):
            if not self.unexplained.any() or not self._find_weighting():
                return

    def _find_weighting(self) -> bool:
        """Fit all that are left and, if that explains none, the largest few by themselves."""
        left = np.flatnonzero(self.unexplained & self.contributions.totals.any(1))
        largest = left[np.argsort(-self._dims[left], kind="stable")]
        alone = [largest[[index]] for index in np.unique(np.linspace(0, len(left) // 2, 4, dtype=int))[: len(left)]]
        for pool in (left, *alone):
            for with_kept in (False, True) if self.contributions.kept[pool].any() else (False,):
                fitted = self._fit(pool, with_kept, _ITERATIONS)
                if fitted is None or self._weighting(pool, *fitted).is_even:
                    continue
                weights, covariance = fitted
                level = self._level(pool, weights)
                if (explained := self._take(left, weights / level)).size:
                    self.weightings.append(self._weighting(explained, weights, covariance))
                    return True
        return False

    def _take(self, numbers: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Mark the parameters that these weights explain, with as few additions as it takes, and return them."""
        with_kept = len(weights) > len(self.contributions.even)
        for number in numbers.tolist():
            gradient, noise = self._gradients[number], self._noise(number)
            columns = [weights @ self._features(number, with_kept)]
            stages = [np.zeros((0, len(gradient))), *(kind[:, number] for kind in self._additions)]
            for stage, more in enumerate(stages):
                columns += [column for column in more if column.any()]
                solution, left = _least_squares(np.array(columns), gradient)
                if left <= noise:
                    self.is_explained[number], self.has_additions[number] = True, stage > 0
                    self.is_stale[number] = stage == 2 and self._dims[number] > _FEW_ELEMENTS + len(columns)
                    self.factors[number], self._errors[number] = solution[0], left / np.linalg.norm(gradient)
                    apart = _least_squares(np.array(columns[1:]), columns[0])[1] * abs(solution[0])
                    self.factor_rtol[number] = noise / apart + _LEAST_TOLERANCE if apart else np.inf
                    break
        return numbers[self.is_explained[numbers]]

    def _fit(self, numbers: np.ndarray, with_kept: bool, iterations: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the weights that fit some gradients best, and their covariance, or None if too few numbers show."""
        given = self.contributions
        numbers = numbers[self._dims[numbers] > _FEW_ELEMENTS]
        numbers = numbers[np.argsort(-self._dims[numbers], kind="stable")][:_MOST_POOLED]
        weights = np.append(given.even, np.zeros(given.shape[0] * with_kept))
        equations = [self._equations(number, with_kept, has_additions=iterations > 1) for number in numbers]
        unknowns = np.any([np.diag(products) > 0 for products, _ in equations], axis=0).sum()
        if (self._dims[numbers] - _FEW_ELEMENTS).sum() < max(2 * unknowns, 1):
            return None
        if iterations > 1:  # start from the best weights for one common factor
            products, along = (np.sum(side, axis=0) for side in zip(*equations, strict=True))
            weights = np.linalg.lstsq(products, along, rcond=1e-11)[0]
        covariance = np.zeros((len(weights), len(weights)))
        for _ in range(iterations):
            curvature, slope, whole = np.zeros_like(covariance), np.zeros_like(weights), 0.0
            for products, along in equations:
                direction = products @ weights
                if (square := direction @ weights) > 0:
                    factor = along @ weights / square
                    curvature += factor**2 * (products - np.outer(direction, direction) / square)
                    slope += factor * (along - factor * direction)
                    whole += factor**2 * np.trace(products)
            values, vectors = np.linalg.eigh(curvature)
            is_seen = values > 1e-11 * whole
            covariance = (vectors[:, is_seen] / values[is_seen]) @ vectors[:, is_seen].T
            weights = weights + covariance @ slope
        return weights, covariance

    def _equations(self, number: int, with_kept: bool, has_additions: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return a parameter's normal equations, in units of its noise, and apart from whatever it may have added."""
        features = self._features(number, with_kept)
        additions = np.concatenate([kind[:, number] for kind in self._additions])
        if has_additions and additions.any():
            basis = np.linalg.qr(additions[additions.any(1)].T)[0]
            features -= (features @ basis) @ basis.T
        variance = self._noise(number) ** 2 / self._dims[number]
        return features @ features.T / variance, features @ self._gradients[number] / variance

    def _given_cells(self, numbers: np.ndarray) -> np.ndarray:
        given = self.contributions
        is_used = np.any([given.sketches[number].any(1) for number in numbers], axis=0)
        return given.is_given & (given.to_cells @ ~is_used == 0).reshape(given.shape)

    def _level(self, numbers: np.ndarray, weights: np.ndarray) -> float:
        """Return the usual weight: the lower median of those that are not next to nothing."""
        given = self.contributions
        cells = (given.to_cells @ weights[: len(given.even)])[self._given_cells(numbers).ravel()]
        cells = np.append(cells, weights[len(given.even) :]) if len(weights) > len(given.even) else cells
        counted = np.sort(cells[np.abs(cells) > 0.02 * np.abs(cells).max(initial=0.0)])
        return float(counted[(len(counted) - 1) // 2]) if counted.size else 1.0

    def _weighting(self, numbers: np.ndarray, weights: np.ndarray, covariance: np.ndarray) -> Weighting:
        given, level, count = self.contributions, self._level(numbers, weights), len(self.contributions.even)
        cells = (given.to_cells @ weights[:count]).reshape(given.shape) / level
        variances = ((given.to_cells @ covariance[:count, :count]) * given.to_cells).sum(1).reshape(given.shape)
        is_given = self._given_cells(numbers)
        of_level = np.median(variances[is_given]) / np.sqrt(count) if is_given.any() else 0.0  # it is a median of many
        rounding = _WEIGHT_ROUNDINGS * self._roundoff[numbers].max() + _LEAST_TOLERANCE
        errors = np.sqrt(np.maximum(variances + of_level * cells**2, 0)) / abs(level)
        tolerance = rounding * np.maximum(np.abs(cells), 1) + _STANDARD_ERRORS * errors
        kept = weights[count:] / level if len(weights) > count else None
        return Weighting(numbers, np.where(is_given, cells, np.nan), tolerance, kept)

    @functools.cached_property
    def main(self) -> Weighting | None:
        """The weighting of the most elements."""
        sizes = self.contributions.model.sizes
        return max(self.weightings, key=lambda weighting: sizes[weighting.params].sum(), default=None)

    @functools.cached_property
    def batch_factors(self) -> np.ndarray:
        """`factors`, where ranks that share a batch and compute the same contribution count as one."""
        return self.factors * self.shared_repeats

    @functools.cached_property
    def _witnesses(self) -> np.ndarray:
        """Whether every data rank is seen to contribute to all of a parameter, and so is not summed in the graph."""
        given = self.contributions
        copies = given.elements.sum(1) / given.model.sizes / self.shared_repeats
        return (self.factor_rtol < WIDEST) & (copies > given.data_ranks - 0.01)

    @property
    def sees_the_reduction(self) -> bool:
        """Whether `usual_factor` holds all that happens to a data rank's contribution."""
        return bool(self._witnesses.any())

    @functools.cached_property
    def usual_factor(self) -> float:
        """The weight of a usual cell, in most of the parameters that show it best. It is NaN if none does."""
        is_telling = self.factor_rtol < WIDEST
        for chosen in (self._witnesses & (self.repeats == 1), self._witnesses, is_telling):
            if chosen.any():
                factors = np.sort(self.batch_factors[chosen])
                return float(factors[(len(factors) - 1) // 2])
        return np.nan


def _least_squares(columns: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the multiples of some sketches that come closest to another, and the length of what they leave."""
    if not len(columns):
        return np.zeros(0), float(np.linalg.norm(target))
    lengths = np.linalg.norm(columns, axis=1)
    lengths[lengths == 0] = 1
    solution = np.linalg.lstsq((columns / lengths[:, None]).T, target, rcond=1e-6)[0] / lengths
    return solution, float(np.linalg.norm(solution @ columns - target))
