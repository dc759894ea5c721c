"""Matches a factor on the gradients with the numbers that a step divides by."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import Divisor, OffBy
from clipcheck.core.param_layout import ParamLayout


def axis_divisors(axes: Mapping[str, int]) -> list[Divisor]:
    """Return the size of divisor axis as a number that a step may divide by."""
    return [Divisor("axis", size, axis) for axis, size in axes.items()]


def matching_divisors(factor: float, divisors: Sequence[Divisor], rtol: float) -> tuple[tuple[Divisor, ...], ...]:
    """Return every set of up to three divisors whose product is the factor, or its inverse."""
    whole = 1 / factor if 0 < abs(factor) < 1 else factor
    divisors = [divisor for divisor in divisors if divisor.size > 1]
    matches = []
    for count in (1, 2, 3):
        for subset in itertools.combinations(divisors, count):
            if math.isclose(math.prod(divisor.size for divisor in subset), whole, rel_tol=rtol):
                matches.append(subset)
    return tuple(matches)


def off_by(names: Sequence[str], factor: float, evidence: OffBy, params: Sequence[ParamLayout]) -> Cause:
    """Return the cause of gradients that are off by a factor. Where divisors match it, it becomes their product."""
    matches = evidence.matches
    if set(names) <= {param.name for param in params if param.expert}:
        matches = tuple(subset for subset in matches if any(divisor.axis == "ep" for divisor in subset)) or matches
    axes: tuple[str, ...] = ()
    if matches:
        product = float(math.prod(divisor.size for divisor in matches[0]))
        factor = 1 / product if abs(factor) < 1 else product
        axes = tuple(divisor.axis for divisor in matches[0] if divisor.of == "axis")
    evidence = dataclasses.replace(evidence, matches=matches)
    return Cause(CauseKind.GRADIENT_FACTOR, tuple(names), axes=axes, factor=factor, evidence=evidence)
