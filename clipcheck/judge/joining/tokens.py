"""Finds the weight of each token or sample in a step: its weight in its own loss, times that of its microbatch."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clipcheck.core.floats import ROUNDOFFS
from clipcheck.core.recording_format import CROSS_ENTROPY, BackwardPass, LossTerm
from clipcheck.judge.joining.weighing import Weighing

_ROUNDINGS, _LEAST_TOLERANCE = 4, 1e-4


class _Loss(NamedTuple):
    """The loss of one microbatch, on the ranks that share it."""

    microbatch: int
    term: LossTerm
    cell_weight: float
    cell_tolerance: float


def _rtol(term: LossTerm) -> float:
    return _ROUNDINGS * ROUNDOFFS.get(term.dtype, 0.0) + _LEAST_TOLERANCE


def _main_term(lines: Sequence[BackwardPass]) -> tuple[LossTerm, bool] | None:
    """Return a pass's first cross-entropy or else its first loss, with the chunks that follow, and if that is all."""
    terms = [term for line in lines for term in line.losses]
    terms = [term for term in terms if term.total] or terms[:1]
    if not terms or not all(math.isfinite(term.total) for term in terms):
        return None
    first = next((term for term in terms if term.kind == CROSS_ENTROPY), terms[0])
    chunks = [
        term for term in terms if term.kind == first.kind and math.isclose(term.weight, first.weight, rel_tol=1e-6)
    ]
    counts = [term.count for term in chunks]
    count = None if None in counts else sum(filter(None, counts))
    joined = LossTerm(
        first.kind, first.dtype, first.weight, sum(term.total for term in chunks), count, first.targets, first.classes
    )
    return joined, len(chunks) == len(terms)


class Tokens:
    """The tokens of one step. Microbatches that reach no gradient are left out."""

    def __init__(self, weighing: Weighing) -> None:
        self._weighing, given, main = weighing, weighing.contributions, weighing.main
        self.has_further_terms = False
        sharing: dict[tuple, tuple[LossTerm, list[int]]] = {}
        for rank, passes in enumerate(given.passes):
            for microbatch, lines in enumerate(passes):
                if (read := _main_term(lines)) is not None:
                    self.has_further_terms |= not read[1]
                    sharing.setdefault((microbatch, lines[0].loss_value, read[0]), (read[0], []))[1].append(rank)
        self._losses: list[_Loss] = []
        for (microbatch, *_), (term, ranks) in sharing.items() if main is not None else ():
            assert main is not None
            row = given.row_of(microbatch)
            seen = [rank for rank in ranks if not math.isnan(main.cells[row, rank])]
            if not seen:  # it is of another stage, or has no token
                self._losses.append(_Loss(microbatch, term, self._weight_elsewhere(row, ranks), 0.0))
            elif not main.is_zero[row, seen].all():
                weight, tolerance = float(main.cells[row, seen].mean()), float(main.tolerance[row, seen].max())
                is_one = abs(weight - 1) <= tolerance and main.is_even_but_for(main.is_zero)
                self._losses.append(_Loss(microbatch, term, *((1.0, 0.0) if is_one else (weight, tolerance))))

    def _weight_elsewhere(self, row: int, ranks: list[int]) -> float:
        for weighting in self._weighing.weightings:
            if not np.isnan(cells := weighting.cells[row, ranks]).all():
                return float(np.nanmean(cells))
        return 1.0

    @property
    def microbatches(self) -> int:
        """How many microbatches have a loss."""
        return len({loss.microbatch for loss in self._losses})

    @property
    def parts(self) -> int:
        """How many losses the step adds up, over its microbatches and data ranks."""
        return len(self._losses)

    @functools.cached_property
    def _counted(self) -> list[_Loss]:
        return [loss for loss in self._losses if loss.term.count != 0]

    @property
    def are_read(self) -> bool:
        """Whether every microbatch has the same loss function, which gives all of its own tokens one weight."""
        terms = [loss.term for loss in self._counted]
        is_one_loss = len({(term.kind, term.classes) for term in terms}) == 1
        return is_one_loss and all(term.count for term in terms) and self._weighing.sees_the_reduction

    @property
    def count(self) -> int:
        """How many tokens there are, if they are read."""
        return sum(loss.term.count or 0 for loss in self._losses)

    @functools.cached_property
    def rtol(self) -> float:
        """How far rounding can take a weight."""
        return max((_rtol(loss.term) + loss.cell_tolerance for loss in self._losses), default=0.0)

    @functools.cached_property
    def total(self) -> float | None:
        """The gradient as a multiple of that of the mean loss, if that shows."""
        if not self._counted or not self._weighing.sees_the_reduction:
            return None
        return self._weighing.usual_factor * sum(loss.term.total * loss.cell_weight for loss in self._losses)

    @functools.cached_property
    def extremes(self) -> tuple[float, float]:
        """The lowest and the highest weight of a token, as multiples of the mean. They must be read."""
        weights = np.array([loss.term.weight * loss.cell_weight for loss in self._counted])
        mean = np.average(weights, weights=[loss.term.count or 0 for loss in self._counted])
        return float(weights.min() / mean), float(weights.max() / mean)

    @property
    def are_even(self) -> bool:
        """Whether they are read, and all count the same."""
        return self.are_read and self.extremes[1] - self.extremes[0] <= self.rtol

    @property
    def are_a_mean_of_means(self) -> bool:
        """Whether the parts that give their tokens different weights each add up to the same.

        A part is a microbatch, or all those of a rank, or any other set of them that is divided by its own count.
        """
        totals: dict[float, list[float]] = {}
        for loss in self._counted:
            totals.setdefault(loss.term.weight, []).append(loss.term.total * loss.cell_weight)
        for join in (np.mean, np.sum):
            parts = [float(join(of_part)) for of_part in totals.values()]
            if max(parts) - min(parts) <= self.rtol * max(parts):
                return True
        return False
