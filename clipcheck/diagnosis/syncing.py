"""Finds the factor by which gradients were wrong before the clip."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import Divisor, OffBy, ReferenceDiffers
from clipcheck.core.floats import FORMATS
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.verdict import CheckName, Verdict
from clipcheck.diagnosis.fields import located
from clipcheck.judge.tensors import Compared, length


def diagnose_synced(
    pairs: Sequence[Compared], verdict: Verdict, axes: Mapping[str, int], rtol: float, params: Sequence[ParamLayout]
) -> list[Cause]:
    """Return why gradients differ from a reference's before the clip. They may be sketches, and `axes` has no pp."""
    wrong, check = list(verdict.wrong), verdict.checks[CheckName.SYNCED]
    factors = common_factors([pair for pair in pairs if pair[0].param in verdict.wrong], rtol)
    if factors[wrong[0]] is None:
        fits_16_bits = max(verdict.params[name] for name in wrong) < math.sqrt(FORMATS["bf16"].roundoff)
        evidence = ReferenceDiffers(check.message, fits_16_bits)
        return [located(Cause(CauseKind.UNEXPLAINED, tuple(wrong), ranks=check.ranks, evidence=evidence), params)]
    names, factor = alike(factors, wrong[0], rtol)
    is_all = len(names) == len({shard.param for shard, _ in pairs})
    return [off_by(names, factor, is_all, axis_divisors(axes), rtol, params)]


def never_summed(parameters: Sequence[str], axis: str) -> Cause:
    """Return the cause of gradients whose copies differ along an axis."""
    return Cause(CauseKind.NEVER_SUMMED, tuple(parameters), axes=(axis,))


def common_factors(pairs: Iterable[Compared], tolerance: float) -> dict[str, float | None]:
    """Return, for each parameter, the one factor by which it is off on every rank, or None if there is none."""
    found: dict[str, float | None] = {}
    for name, group in itertools.groupby(sorted(pairs, key=lambda pair: pair[0].param), lambda pair: pair[0].param):
        got, right = np.concatenate([[shard.values, expected] for shard, expected in group], axis=1)
        factor = float(got @ right / (right @ right)) if right.any() else 1.0
        found[name] = factor if length(got - factor * right) <= tolerance * length(got) else None
    return found


def alike(factors: Mapping[str, float | None], first: str, tolerance: float) -> tuple[list[str], float]:
    """Return the parameters that share the first one's factor, and that factor."""
    factor = factors[first] or 0.0
    return [name for name, other in factors.items() if math.isclose(other or 0, factor, rel_tol=tolerance)], factor


def axis_divisors(axes: Mapping[str, int]) -> list[Divisor]:
    """Return the size of each axis as a number that a step may divide by."""
    return [Divisor("axis", size, axis) for axis, size in axes.items()]


def off_by(
    names: Sequence[str],
    factor: float,
    is_all: bool,
    divisors: Sequence[Divisor],
    tolerance: float,
    params: Sequence[ParamLayout],
) -> Cause:
    """Return the cause of gradients that are off by a factor, with the divisors that could have given it."""
    is_fraction = 0 < abs(factor) < 1
    whole = 1 / factor if is_fraction else factor
    divisors = [divisor for divisor in divisors if divisor.size > 1]
    subsets = (subset for n in (1, 2, 3) for subset in itertools.combinations(divisors, n))
    matches = [s for s in subsets if math.isclose(math.prod(each.size for each in s), whole, rel_tol=tolerance)]
    if set(names) <= {param.name for param in params if param.expert}:
        matches = [subset for subset in matches if any(each.axis == "ep" for each in subset)] or matches
    axes: tuple[str, ...] = ()
    if matches:
        whole = float(math.prod(each.size for each in matches[0]))
        factor = 1 / whole if is_fraction else whole
        axes = tuple(each.axis for each in matches[0] if each.of == "axis")
    evidence = OffBy(is_all, tuple(matches))
    return located(Cause(CauseKind.GRADIENT_FACTOR, tuple(names), axes=axes, factor=factor, evidence=evidence), params)
