"""How far a right implementation can be from the reference.

`u` is the unit roundoff of the gradients' dtype. With mixed dtypes, each counts by its share of `n^p`. `w` is
`min(u, 2^-24)`, since one device accumulates 16-bit gradients in fp32. There are `k` tensors and `W` ranks.

All terms of the sum are positive, so a chain of `m` additions adds at most `m` roundings, and the root divides that by
`p`. This count covers norms of norms, sums of powers, rescaling by the largest element, and accumulation in float64:

    a root, and a power to undo it, at each of 4 levels    4 (1 + 1/p) u, or 4 u for p = 1
    `pow` is good to 1 ulp, not half                       the same again, in w
    1/p is itself rounded, for p other than 1 and 2        4 |ln n| w, with the largest such logarithm of any tensor
    adding over ranks, in the gradients' dtype             (W - 1) u / p
    adding over tensors                                    (k - 1) w / p
    adding within a tensor of N elements                   d w / p
    dividing by the largest element, and multiplying back  2 u
    the absolute value of a complex element                2 u, and N counts both its parts

The levels are shard, bucket, mesh and pipeline. `d` is N - 1 without the zeros, or ceil(log2 N) where the plain sum is
exact, which allows a rescaled sum in a tree. Tensors of generated cases can differ in scale, so there `d` is also taken
over all their elements as one chain. The inf norm selects and does not add, so only the last two rows apply to it. With
`x` the total, the bound is exp(x) - 1, which covers products of errors.

The coefficient adds 4 roundings: `n + eps`, `max_norm`, the quotient, and a reciprocal for code that divides. Each
gradient adds 2 in its own dtype, for the cast of the coefficient and the product, and the smallest subnormal number. A
Partial gradient is compared as the sum of its parts, each of which rounds at its own size.

Gradients must stay untouched only where `max_norm` exceeds `n + eps` by twice the coefficient's bound. No case puts it
measurably between `n` and `n + eps`, so code that tests `norm > max_norm` before it scales is right too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clipcheck.core.floats import FORMATS

LEVELS = 4
"""Times that a norm may be rooted and raised again: shard, bucket, mesh and pipeline."""
RESCALING = 2
"""Roundings in dividing by the largest element, and multiplying back."""
COEFFICIENT = 4
"""Roundings from the norm to the coefficient: epsilon, max_norm, the quotient and a reciprocal."""
MODULUS = 2
"""Roundings in taking the absolute value of a complex number."""
APPLYING = 2
"""Roundings in applying it: the cast to the gradient's dtype, and the product."""
USUAL = 3
"""Roundings that a norm in 16 bits is off by in practice. `derive` counts the worst case, on many ranks."""


@dataclass(frozen=True)
class Summand:
    """One logical gradient, as far as its rounding errors go."""

    dtype: str
    norm: float
    additions: int
    """The longest chain of inexact additions within it."""
    is_complex: bool = False


@dataclass(frozen=True)
class Bounds:
    """The largest relative errors that rounding can cause."""

    norm: float
    coefficient: float

    def element(self, dtype: str) -> float:
        """Return the bound on one element of a clipped gradient."""
        return compound(self.coefficient + APPLYING * FORMATS[dtype].roundoff)


def compound(first_order: float) -> float:
    """Return a bound that also covers the products of errors that a first-order count leaves out."""
    return math.expm1(first_order)


def additions(values: np.ndarray, dtype: str, p: float, unit: float | None) -> int:
    """Return the longest chain of inexact additions. `unit` is a power of two that divides every value, if known."""
    if math.isinf(p):
        return 0
    if np.iscomplexobj(values):  # the real and the imaginary parts may be added apart
        return max(2 * int(np.count_nonzero(values)) - 1, 0)
    if values.size <= 1:
        return 0
    capacity = 2.0 ** max(FORMATS[dtype].digits, FORMATS["fp32"].digits)
    with np.errstate(over="ignore"):
        exact = unit is not None and p == int(p) and float((np.abs(values / unit) ** p).sum()) <= capacity
    return math.ceil(math.log2(values.size)) if exact else max(int(np.count_nonzero(values)) - 1, 0)


def derive(summands: Sequence[Summand], p: float, ranks: int, norm: float) -> Bounds:
    """Return the bounds for the p-norm of these gradients on that many ranks."""
    stored = _weighted([FORMATS[s.dtype].roundoff for s in summands], summands, p, norm)
    wide = min(stored, FORMATS["fp32"].roundoff)
    if math.isinf(p):
        error = RESCALING * stored
    else:
        per_level = 1 if p == 1 else 1 + 1 / p
        inexact_exponent = 0 if p in (1, 2) else max(map(_log_size, [norm, *(s.norm for s in summands)]))
        chain = max(len(summands) - 1, 0) + max((s.additions for s in summands), default=0)
        error = stored * (LEVELS * per_level + (ranks - 1) / p + RESCALING)
        error += wide * (LEVELS * (per_level + inexact_exponent) + chain / p)
    error += MODULUS * max((FORMATS[s.dtype].roundoff for s in summands if s.is_complex), default=0.0)
    return Bounds(compound(error), compound(error + COEFFICIENT * stored))


def _log_size(value: float) -> float:
    return abs(math.log(value)) if value else 0.0


def _weighted(roundoffs: list[float], summands: Sequence[Summand], p: float, norm: float) -> float:
    """Each dtype's roundoff counts by its share of the norm."""
    if not norm or len(set(roundoffs)) == 1:
        return max(roundoffs, default=FORMATS["fp32"].roundoff)
    if math.isinf(p):
        return max(u for u, s in zip(roundoffs, summands, strict=True) if s.norm == norm)
    return sum(u * (s.norm / norm) ** p for u, s in zip(roundoffs, summands, strict=True))
