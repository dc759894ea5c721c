"""The one comparison of tensors with a reference's, for the suite, an audit and a recorded job.

Each source says how its tensors differ as `Differences`. The suite has the elements, and an audit their exact inner
products, so both give a `PieceDifference` for each piece. A recording has exact norms, and sketches for the angles.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clipcheck.core.floats import FORMATS
from clipcheck.core.precision import WIDEST
from clipcheck.core.text import name_ranks
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, Check, CheckName, Verdict
from clipcheck.judge.differences import Differences, PieceDifference, by_param

FEW_ELEMENTS = 8
"""With no more elements than this, noise may by chance point the right way."""


class Tolerance(NamedTuple):
    """How far each of some tensors may be from the reference's."""

    rtol: np.ndarray | float = 0.0
    """The allowed distance, as a share of the reference's norm."""
    norm_rtol: np.ndarray | float = math.inf
    """The allowed relative error in the norm of a tensor that points the right way."""
    atol: np.ndarray | float = 0.0
    """A distance that is always allowed."""
    zero_atol: np.ndarray | float = math.inf
    """The largest norm that the reference's tensor may have, if ours is all zeros."""


@dataclass(frozen=True, eq=False)
class TensorComparison:
    """Some tensors, each set against the reference's. Every array has one entry for each name."""

    names: Sequence[str]
    sizes: np.ndarray
    differences: Differences
    tolerance: Tolerance

    @functools.cached_property
    def _allowed(self) -> np.ndarray:
        """The allowed distance. Rounding turns a tensor more than it stretches it, and never leaves all zeros.

        So one that points the right way is held to its norm, and one that has vanished to next to nothing. Both rules
        hold even below `atol`.
        """
        differences, tolerance, norm = self.differences, self.tolerance, self.differences.reference_norm
        allowed = np.maximum(tolerance.rtol * norm, tolerance.atol)
        shows_direction = self.sizes > FEW_ELEMENTS
        stretch = np.maximum(tolerance.norm_rtol, 2 * differences.angle)
        is_stretched = shows_direction & (differences.angle < WIDEST) & (np.abs(differences.norm_ratio - 1) > stretch)
        is_stretched &= (differences.angle > 0) | (differences.distance > tolerance.atol)
        is_stretched &= differences.distance <= allowed
        allowed[is_stretched] = stretch[is_stretched] * norm[is_stretched]
        has_vanished = shows_direction & (differences.norm_ratio == 0)
        return np.where(has_vanished, np.minimum(allowed, tolerance.zero_atol), allowed)

    @functools.cached_property
    def bound(self) -> np.ndarray:
        """The allowed error."""
        norm = self.differences.reference_norm
        return np.where(norm > 0, self._allowed / np.where(norm > 0, norm, 1.0), self.tolerance.rtol)

    @functools.cached_property
    def is_wrong(self) -> np.ndarray:
        """Whether each tensor is outside its bound."""
        return self.differences.distance > self._allowed

    @functools.cached_property
    def is_noise(self) -> np.ndarray:
        """Whether the reference's tensor is too small to tell from rounding."""
        return self.differences.reference_norm <= self.tolerance.atol

    def names_of(self, mask: np.ndarray) -> tuple[str, ...]:
        """Return the names of the tensors that a mask selects."""
        return tuple(self.names[number] for number in np.flatnonzero(mask).tolist())

    def _worst(self, among: np.ndarray) -> int:
        """Return the tensor that takes most of its bound. Wrong ones come first, then inexact ones, and noise last."""
        differences = self.differences
        with np.errstate(all="ignore"):
            share = np.where(differences.distance == 0, 0.0, differences.distance / self._allowed)
        is_more_than_noise = differences.reference_norm >= self.tolerance.atol
        keys = (differences.error, share, is_more_than_noise, ~differences.is_bitwise, self.is_wrong, among)
        return int(np.lexsort(keys)[-1])

    def check(self, among: np.ndarray, describe: Callable[[int], str]) -> Check:
        """Return the check on the tensors that a mask selects. `describe` gives the message for the worst."""
        if not among.any():
            return Check()
        worst, wrong_count = self._worst(among), int(self.is_wrong[among].sum())
        message = describe(worst)
        if wrong_count > 1:
            message += f"; {wrong_count - 1} more parameters differ"
        grade = OUTSIDE if wrong_count else BITWISE if self.differences.is_bitwise[among].all() else BOUNDED
        error, ulps = float(self.differences.error[worst]), 0.0 if grade is BITWISE else None
        return Check(grade, error, float(self.bound[worst]), ulps, message)

    def verdict(self, name: CheckName, pieces: Iterable[PieceDifference], dtype: str) -> Verdict:
        """Return the check on all the tensors, with the ranks whose pieces are at fault."""
        wrong = self._factors_at_fault(pieces)

        def describe(number: int) -> str:
            message = f"{self.names[number]} differs from one device's"
            if factors := wrong.get(self.names[number]):
                rank, factor = next(iter(factors.items()))
                relation = "no multiple of that" if math.isnan(factor) else f"about {factor:.6g} times that"
                message += f" on {name_ranks(factors)}: on rank {rank} it is {relation}"
            return message

        check = self.check(np.ones(len(self.names), bool), describe)
        if check.error is not None:
            ranks = tuple(sorted(set().union(*wrong.values())))
            check = dataclasses.replace(check, ulps=check.error / (2 * FORMATS[dtype].roundoff), ranks=ranks)
        errors = dict(zip(self.names, self.differences.error.tolist(), strict=True))
        return Verdict({name: check}, {}, errors, wrong)

    def _factors_at_fault(self, pieces: Iterable[PieceDifference]) -> dict[str, dict[int, float]]:
        """Return, for each wrong tensor, the factor on each rank whose piece takes more than its share of the bound."""
        wrong = {}
        by_name = by_param(pieces)
        for number in np.flatnonzero(self.is_wrong).tolist():
            name = self.names[number]
            share = self._allowed[number] / math.sqrt(len({piece.replica for piece in by_name[name]}))
            at_fault = [piece for piece in by_name[name] if piece.miss.distance > share]
            wrong[name] = {rank: piece.miss.factor for piece in at_fault for rank in piece.ranks}
        return wrong
