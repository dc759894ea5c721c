"""What one device gives for a call of a clip, and how far from that a right implementation can be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clipcheck.core import bounds, reference
from clipcheck.core.floats import coarsest


class ClipArguments(NamedTuple):
    """What a call asks for, and the epsilon that the implementation declares."""

    p: float
    max_norm: float | None
    eps: float
    error_if_nonfinite: bool = False


class WholeGradient(NamedTuple):
    """One parameter's gradient as one device holds it."""

    values: np.ndarray
    dtype: str
    unit: float | None = None
    """A power of two that divides every value, if one is known. Sums of such values can be exact."""


@dataclass(frozen=True)
class Expected:
    """What one device gives for one call."""

    p: float
    norm: float
    coefficient: float
    max_norm: float | None
    eps: float
    dtype: str
    """The coarsest dtype, in which "bitwise" and "ulp" are meant for the norm."""
    bounds: bounds.Bounds
    must_raise: bool = False
    """Whether a non-finite norm must raise."""

    @property
    def leaves_alone(self) -> bool:
        """Whether no rounding could bring the coefficient below 1."""
        if self.max_norm is None:
            return True
        return self.max_norm >= (self.norm + self.eps) * (1 + 2 * self.bounds.coefficient) and self.max_norm > 0


def expect(
    gradients: Sequence[WholeGradient], arguments: ClipArguments, ranks: int, as_one_sum: bool = False
) -> Expected:
    """Return what is expected of a clip of these gradients on that many ranks.

    With `as_one_sum`, the bound also allows for code that adds the elements of all the gradients in one chain. That
    matters where their scales differ, since a sum that is exact within each gradient then is not exact across them.
    """
    p = arguments.p
    joined = np.concatenate([np.zeros(0), *(gradient.values.ravel() for gradient in gradients)])
    norm, chain = reference.norm(joined, p), 0
    if as_one_sum and len(gradients) > 1:
        smallest_unit = min(gradient.unit or 0.0 for gradient in gradients) or None
        chain = bounds.additions(joined, coarsest(gradient.dtype for gradient in gradients), p, smallest_unit)
    summands = []
    for values, dtype, unit in gradients:
        additions = max(chain, bounds.additions(values, dtype, p, unit))
        summands.append(bounds.Summand(dtype, reference.norm(values, p), additions, np.iscomplexobj(values)))
    return expect_from_norms(norm, summands, arguments, ranks)


def expect_from_norms(
    norm: float, summands: Sequence[bounds.Summand], arguments: ClipArguments, ranks: int, measured_error: float = 0.0
) -> Expected:
    """The same, where no process holds the gradients whole.

    `measured_error` is a relative error in the norm that was measured for these gradients, and adds to the bounds.
    """
    p, max_norm, eps, must_raise = arguments
    derived = bounds.derive(summands, p, ranks, norm) if math.isfinite(norm) else bounds.derive([], p, ranks, 0.0)
    allowed = bounds.Bounds(derived.norm + measured_error, derived.coefficient + measured_error)
    dtype = coarsest([summand.dtype for summand in summands], norm)
    return Expected(p, norm, reference.coefficient(norm, max_norm, eps), max_norm, eps, dtype, allowed, must_raise)
