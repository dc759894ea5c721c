"""Finds why gradients differ from a reference's before the clip: for the suite, an audit and a recorded job alike.

Gradients that are stale, stray, lost or a multiple of the right ones show in a `TensorComparison` alone. To tell why
one points elsewhere takes evidence that only some sources have, so each brings its own `explain_angles`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import Divisor, Hint, NotCleared, OffBy, RunsDiffer
from clipcheck.core.param_layout import ParamLayout
from clipcheck.diagnosis.factors import matching_divisors, off_by
from clipcheck.diagnosis.fields import located
from clipcheck.judge.differences import length
from clipcheck.judge.reference import FEW_ELEMENTS, TensorComparison

_MOST = 0.9
"""What holds for more than this share of the gradients is taken to hold for all."""
EXPLAINS = 0.25
"""A fit may leave at most this share of the difference that it is meant to explain."""


class WithEarlier(NamedTuple):
    """One gradient, the right one, and what the step before would have left. They are elements, or sketches."""

    seen: np.ndarray
    right: np.ndarray
    earlier: np.ndarray


@dataclass(frozen=True)
class WrongGradients:
    """All that is known of gradients that failed a comparison. Arrays have an entry for each of its names."""

    comparison: TensorComparison
    is_wrong: np.ndarray
    """Those to explain."""
    is_stray: np.ndarray
    """Whether the reference has no such gradient."""
    is_telling: np.ndarray
    """Whether a fault in every gradient would show in this one."""
    is_placed: np.ndarray
    """Whether its angle is known."""
    max_angle: np.ndarray
    """Up to this angle, a gradient is a multiple of the reference's."""
    factor_rtol: np.ndarray
    """Factors that are this close are the same."""
    divisors: Sequence[Divisor]
    params: Sequence[ParamLayout]
    against: str = "one device"
    step: int = 0
    """The first step that is wrong, counted from 0, where earlier ones are known to be right."""
    earlier: Sequence[Sequence[WithEarlier]] = ()
    """For each form in which the step before may have left its gradients, every gradient beside that."""
    explain_angles: Callable[["WrongGradients", np.ndarray], list[Cause]] = lambda gradients, mask: []
    """Returns the causes of all the gradients in a mask, some of which point elsewhere, or none."""
    hint: Callable[[np.ndarray], Hint] = lambda errors: ""
    """Returns what could explain these errors, where no cause does."""
    has_other_faults: bool = False


def diagnose_gradients(gradients: WrongGradients) -> list[Cause]:
    """Return the causes. The last is `unexplained` if they do not account for every wrong gradient."""
    return [located(cause, gradients.params) for cause in _causes(gradients)]


def never_summed(axes_by_name: Mapping[str, Sequence[str]], params: Sequence[ParamLayout]) -> list[Cause]:
    """Return a cause for each axis along which replicas differ. Replicas that share a rank differ along none."""
    names_by_axes: dict[tuple[str, ...], list[str]] = {}
    for name, axes in axes_by_name.items():
        keys: list[tuple[str, ...]] = [(axis,) for axis in axes]
        for key in keys or [()]:
            names_by_axes.setdefault(key, []).append(name)
    causes = [Cause(CauseKind.NEVER_SUMMED, tuple(names), axes=axes) for axes, names in names_by_axes.items()]
    return [located(cause, params) for cause in causes]


def _causes(gradients: WrongGradients) -> list[Cause]:
    comparison, left = gradients.comparison, gradients.is_wrong.copy()
    differences = comparison.differences
    if stale := _not_cleared(gradients):
        return [stale]
    causes = []
    is_lost = differences.norm_ratio == 0
    for kind, mask in ((CauseKind.LOST_GRADIENT, is_lost), (CauseKind.STRAY_GRADIENT, gradients.is_stray)):
        if (left & mask).any():
            causes.append(Cause(kind, comparison.names_of(left & mask)))
            left &= ~mask

    is_turned = (differences.angle > gradients.max_angle) & ~comparison.is_noise
    is_multiple = left & ~is_turned & np.isfinite(differences.norm_ratio)
    are_all_multiples = not (left & ~is_multiple).any()
    if not are_all_multiples and (of_angles := gradients.explain_angles(gradients, left)):
        return causes + of_angles

    # A few elements, or a norm alone, show no direction. Their ratio counts only beside other evidence for it.
    shows_direction = set(comparison.names_of((comparison.sizes > FEW_ELEMENTS) & gradients.is_placed))
    factors = common_factors(gradients, is_multiple, gradients.factor_rtol)
    is_only_fault = len(factors) == 1 and are_all_multiples and not gradients.has_other_faults
    for cause in factors:
        has_divisor = isinstance(cause.evidence, OffBy) and cause.evidence.matches
        if is_only_fault or has_divisor or shows_direction.intersection(cause.parameters):
            causes.append(cause)
            left &= ~np.isin(comparison.names, cause.parameters)
    return [*causes, _unexplained(gradients, left)] if left.any() else causes


def _not_cleared(gradients: WrongGradients) -> Cause | None:
    """Return a cause if the wrong gradients are right once those of the step before are taken away."""
    for rows in gradients.earlier if gradients.is_wrong.any() else ():
        misses = np.array([length(seen - right) for seen, right, _ in rows])
        left = np.array([length(seen - right - earlier) for seen, right, earlier in rows])
        sizes = np.array([max(length(seen), length(right)) for seen, right, _ in rows])
        is_mended = (misses > 0) & (left <= np.minimum(gradients.max_angle * sizes, EXPLAINS * misses))
        if np.mean(is_mended[gradients.is_wrong]) <= _MOST:
            continue
        is_cleared = ~gradients.is_wrong & ~gradients.comparison.is_noise & (misses < EXPLAINS * left)
        if not is_cleared.any():
            return Cause(CauseKind.STALE, evidence=NotCleared())
        if not (gradients.is_wrong & gradients.is_stray).any():  # what only an unused parameter keeps is a stray
            return Cause(CauseKind.STALE, gradients.comparison.names_of(gradients.is_wrong), evidence=NotCleared())
    return None


def common_factors(gradients: WrongGradients, mask: np.ndarray, rtol: np.ndarray) -> list[Cause]:
    """Return a cause for each factor that some of these gradients share, the commonest first."""
    factors, left, causes = gradients.comparison.differences.norm_ratio, mask.copy(), []
    is_any_right = (gradients.is_telling & ~gradients.is_wrong).any()
    while left.any():
        candidates = factors[left]
        is_near = left[:, None] & (np.abs(factors[:, None] - candidates) <= np.abs(candidates) * rtol[:, None])
        shares_it = is_near[:, np.argmax(is_near.sum(0))]
        tolerance = float(np.median(rtol[shares_it]))
        digits = max(2, round(-math.log10(max(tolerance, 1e-15))) + 2)
        factor = float(f"{np.median(factors[shares_it]):.{digits}g}")
        is_most = shares_it[gradients.is_telling].sum() > _MOST * gradients.is_telling.sum()
        is_all = bool(is_most and not is_any_right and np.array_equal(shares_it, mask))
        evidence = OffBy(
            is_all, matching_divisors(factor, gradients.divisors, tolerance), gradients.against, gradients.step
        )
        causes.append(off_by(gradients.comparison.names_of(shares_it), factor, evidence, gradients.params))
        left &= ~shares_it
    return causes


def _unexplained(gradients: WrongGradients, mask: np.ndarray) -> Cause:
    differences = gradients.comparison.differences
    errors = differences.error[mask]
    names = tuple(name for _, name in sorted(zip(-errors, gradients.comparison.names_of(mask), strict=True)))
    hint, largest = (
        gradients.hint(errors),
        float(errors.max()) if np.isfinite(differences.distance[mask]).all() else None,
    )
    kind = CauseKind.CLIPPED_EARLY if hint == "early-clips" else CauseKind.UNEXPLAINED
    return Cause(kind, names, evidence=RunsDiffer(largest, hint))
