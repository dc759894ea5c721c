"""The evidence on wrong gradients that only a pair of recordings has: what was seen of their passes."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from clipcheck.core.axes import OTHER_RANKS
from clipcheck.core.causes import Basis, Cause, CauseKind
from clipcheck.core.evidence import Divisor, Hint, OffBy, TermGrows, TokenWeights, TransformedInParts, UnsummedShards
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.precision import WIDEST
from clipcheck.diagnosis.factors import axis_divisors
from clipcheck.diagnosis.fields import based_on
from clipcheck.diagnosis.gradients import WithEarlier, WrongGradients, common_factors, diagnose_gradients
from clipcheck.judge.pairs import StepPair, token_weights
from clipcheck.judge.reference import FEW_ELEMENTS

_CERTAIN = frozenset({CauseKind.GRADIENT_FACTOR, CauseKind.LOST_GRADIENT, CauseKind.STRAY_GRADIENT, CauseKind.STALE})


def is_certain(cause: Cause) -> bool:
    """Return whether other data or dropout cannot give this cause, where every wrong gradient has such a one."""
    return cause.kind in _CERTAIN


def is_common_factor(cause: Cause) -> bool:
    """Return whether the cause is one factor on every gradient."""
    return isinstance(cause.evidence, OffBy) and cause.evidence.is_every_parameter


def gradient_causes(
    pair: StepPair, earlier: StepPair | None, params: Sequence[ParamLayout], unsummed: Sequence[str]
) -> list[Cause]:
    """Return the causes, apart from replicas that differ, which one recording shows by itself."""
    is_apart = np.isin(pair.in_job, pair.job.apart) | np.isin(pair.in_reference, pair.reference.apart)
    gradients = WrongGradients(
        pair.before,
        is_wrong=pair.before.is_wrong & ~is_apart,
        is_stray=~pair.reference.before.exists[pair.in_reference],
        is_telling=pair.is_telling & ~is_apart,
        is_placed=pair.is_placed,
        max_angle=pair.rtol,
        factor_rtol=pair.norm_rtol(pair.precision.half_digits),
        divisors=_divisors(pair),
        params=params,
        against="the reference" if len(pair.reference.model.ranks) > 1 else "one device",
        earlier=[_with_earlier(pair, earlier)] if earlier else [],
        explain_angles=functools.partial(_explain_angles, pair, unsummed),
        hint=functools.partial(_hint, pair),
        has_other_faults=pair.job.apart.size > 0,
    )
    causes = diagnose_gradients(gradients)
    if pair.job.apart.size and not pair.job.has_clip:
        # A clip that was not found puts a factor of its own on the other gradients, when some are never summed.
        return [cause for cause in causes if not isinstance(cause.evidence, OffBy) or cause.evidence.matches]
    return causes


def _with_earlier(pair: StepPair, earlier: StepPair) -> list[WithEarlier]:
    """The earlier step may have had a factor of its own, which this one then has too."""
    factors = np.where(earlier.before.is_wrong, np.nan_to_num(earlier.before.differences.norm_ratio), 1.0)
    right = pair.reference.before.sketch[pair.in_reference] * factors[:, None]
    return list(map(WithEarlier, pair.job.before.sketch[pair.in_job], right, earlier.job.consumed.sketch[pair.in_job]))


def _divisors(pair: StepPair) -> list[Divisor]:
    """Return the numbers by which either run should have divided."""
    divisors: list[Divisor] = []
    for outline in (pair.job, pair.reference):
        axes, passes = outline.model.axes, outline.passes[0]
        divisors += axis_divisors(dict(axes.arranged().grid) | {"ep": axes.sizes.get("ep", 1)})
        divisors += [Divisor("microbatches", passes.backwards), Divisor("loss-scale", passes.loss_scale)]
    return sorted(dict.fromkeys(divisors), key=lambda divisor: divisor.axis in ("pp", "tp", OTHER_RANKS))


def _explain_angles(
    pair: StepPair, unsummed: Sequence[str], gradients: WrongGradients, mask: np.ndarray
) -> list[Cause]:
    if set(unsummed).intersection(pair.names(mask)):
        axes = pair.params[int(np.argmax(mask))].placement.split_axes[:1]
        return [Cause(CauseKind.NEVER_SUMMED, pair.names(mask), axes=axes, evidence=UnsummedShards())]
    if pair.job.dropped is not None and pair.reference.dropped is None:
        return [pair.job.dropped]
    if pair.weighs_tokens_otherwise and np.isfinite(pair.before.differences.norm_ratio[mask]).any():
        return [_token_weighting(pair), *_factors_beside_angles(gradients, mask)]
    is_transformed = pair.job.unexplained[pair.in_job] & pair.reference.unexplained[pair.in_reference]
    return _term_that_grows(pair, mask) or transformed_in_parts(pair, mask, is_transformed)


def _microbatches(pair: StepPair) -> tuple[int, int]:
    return pair.job.passes[-1].backwards, pair.reference.passes[-1].backwards


def _term_that_grows(pair: StepPair, mask: np.ndarray) -> list[Cause]:
    """The terms of a loss should keep their proportions, whatever the number of microbatches."""
    ours, theirs = pair.job.loss_terms, pair.reference.loss_terms
    count, their_count = _microbatches(pair)
    if len(ours) != len(theirs) or len(ours) < 2 or count == their_count or not (ours * theirs).all():
        return []
    ratios = ours / theirs
    spread = max(count, their_count) / min(count, their_count)
    if not math.isclose(ratios.max() / ratios.min(), spread, rel_tol=pair.token_rtol):
        return []
    evidence = TermGrows(count, their_count)
    return [Cause(CauseKind.LOSS_TERM, pair.names(mask), factor=count / their_count, evidence=evidence)]


def transformed_in_parts(pair: StepPair, mask: np.ndarray, is_transformed: np.ndarray) -> list[Cause]:
    """Return the cause, if the wrong gradients are just those that both runs transform and the job splits."""
    is_split = np.bincount(pair.job.model.slot_params[pair.job.gradient_slots], minlength=len(mask))[pair.in_job] > 1
    if (is_transformed & is_split)[mask].all() and not (is_transformed & is_split & ~mask).any():
        return [Cause(CauseKind.TRANSFORMED_EARLY, pair.names(mask), evidence=TransformedInParts())]
    return []


def _token_weighting(pair: StepPair) -> Cause:
    ours, theirs = token_weights(pair.job), token_weights(pair.reference)
    assert ours is not None and theirs is not None
    if math.isclose(*ours, rel_tol=pair.token_rtol):
        return based_on(Basis.REFERENCE, Cause(CauseKind.TOKEN_WEIGHTING, evidence=TokenWeights(*theirs)))
    return Cause(CauseKind.TOKEN_WEIGHTING, evidence=TokenWeights(*ours))


def _factors_beside_angles(gradients: WrongGradients, mask: np.ndarray) -> list[Cause]:
    """Other weights on the tokens stretch a gradient no more than they turn it. A larger factor is a second fault."""
    differences = gradients.comparison.differences
    angles = np.maximum(differences.angle, np.median(differences.angle[mask]))
    is_stretched = mask & (np.abs(np.log(np.abs(differences.norm_ratio))) > 1.5 * angles)
    is_stretched &= gradients.comparison.sizes > FEW_ELEMENTS
    if np.mean(is_stretched[mask]) > 0.5:
        is_stretched = mask
    return common_factors(gradients, is_stretched & np.isfinite(differences.norm_ratio), np.fmin(angles, 2 * WIDEST))


def _hint(pair: StepPair, errors: np.ndarray) -> Hint:
    if any(passes.early_clips for passes in pair.job.passes):
        return "early-clips"
    if any(passes.has_routing for passes in pair.job.passes):
        return "routing"
    may_be_rounding = pair.sensitivity is None and np.median(errors) < min(100 * pair.precision.rtol, 2 * WIDEST)
    return "rounding" if may_be_rounding else "accumulation" if len(set(_microbatches(pair))) > 1 else ""


def with_later(earlier: Sequence[Cause], later: Sequence[Cause]) -> list[Cause]:
    """Return the causes of earlier steps with those of another. One that comes again may have more parameters now."""
    causes = list(earlier)
    for cause in later:
        same = next((number for number, other in enumerate(earlier) if _is_same_fault(other, cause)), None)
        if same is None:
            causes.append(cause)
        elif causes[same].parameters and causes[same].kind is cause.kind:
            parameters = tuple(dict.fromkeys([*causes[same].parameters, *cause.parameters]))
            causes[same] = dataclasses.replace(causes[same], parameters=parameters)
    return causes


def _is_same_fault(earlier: Cause, later: Cause) -> bool:
    """Return False for a difference without a cause only where the earlier fault would have shown again as itself."""
    if later.kind is CauseKind.UNEXPLAINED and (not is_certain(earlier) or earlier.kind is CauseKind.STALE):
        return not earlier.parameters or earlier.kind is later.kind or set(later.parameters) <= set(earlier.parameters)
    return earlier.kind is later.kind and math.isclose(earlier.factor or 0, later.factor or 0, rel_tol=0.1)
