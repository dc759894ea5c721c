"""Finds why a job's gradients differ from its reference's before the clip."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from clipcheck.core.axes import OTHER_RANKS
from clipcheck.core.causes import Basis, Cause, CauseKind
from clipcheck.core.evidence import Divisor, NotCleared, OffBy, Quoted, RunsDiffer, TokenWeights
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.verdict import CheckName
from clipcheck.diagnosis import syncing
from clipcheck.diagnosis.fields import based_on, located
from clipcheck.recording.judging.bounds import FEW_ELEMENTS, WIDEST
from clipcheck.recording.judging.pairs import Pair, token_weights
from clipcheck.recording.judging.snapshots import lengths
from clipcheck.reports.cause_text.phrases import some

_CERTAIN = frozenset({CauseKind.GRADIENT_FACTOR, CauseKind.LOST_GRADIENT, CauseKind.STRAY_GRADIENT, CauseKind.STALE})


def is_certain(cause: Cause) -> bool:
    """Return whether other data or dropout cannot give this cause, where every wrong gradient has such a one."""
    return cause.kind in _CERTAIN


def is_common_factor(cause: Cause) -> bool:
    """Return whether the cause is one factor on every gradient."""
    return isinstance(cause.evidence, OffBy) and cause.evidence.is_every_parameter


def gradient_causes(
    pair: Pair, earlier: Pair | None, layouts: list[ParamLayout], unsummed: Sequence[str]
) -> list[Cause]:
    """Return the causes, apart from copies that differ, which one recording shows by itself."""
    found = pair.before.differences
    left = pair.before.is_wrong & ~np.isin(pair.own, pair.job.apart) & ~np.isin(pair.theirs, pair.reference.apart)
    if left.any() and earlier is not None and _includes_earlier_gradients(pair, earlier):
        return [Cause(CauseKind.STALE, evidence=NotCleared())]
    causes = []
    for kind, mask in (
        (CauseKind.LOST_GRADIENT, left & (found.factor == 0)),
        (CauseKind.STRAY_GRADIENT, left & ~pair.reference.before.exists[pair.theirs]),
    ):
        if mask.any():
            causes.append(Cause(kind, pair.names(mask)))
            left &= ~mask
    if (left & np.isin(pair.names(np.ones_like(left)), unsummed)).any():
        return [*causes, located(_unsummed_shards(pair, left), layouts)]
    is_turned = (found.turn > pair.distance) & ~pair.before.is_noise
    if (left & is_turned).any() and pair.weighs_tokens_otherwise:
        return [*causes, _token_weighting(pair), *_factors_beside_turns(pair, left, layouts)]
    is_multiple = left & ~is_turned & np.isfinite(found.factor)
    # A few elements, or a norm alone, show no direction. Their ratio counts only beside other evidence for it.
    shows_direction = set(pair.names((pair.sizes > FEW_ELEMENTS) & pair.is_placed))
    factors = _factors(pair, is_multiple, pair.length, layouts)
    is_alone = len(factors) == 1 and not (left & ~is_multiple).any() and not pair.job.apart.size
    for cause in factors:
        has_divisor = isinstance(cause.evidence, OffBy) and cause.evidence.matches
        if is_alone or has_divisor or shows_direction.intersection(cause.parameters):
            causes.append(cause)
            left &= ~np.isin(pair.names(np.ones_like(left)), cause.parameters)
    if left.any():
        causes.append(_unexplained(pair, left))
    return [located(cause, layouts) for cause in causes]


def _includes_earlier_gradients(pair: Pair, earlier: Pair) -> bool:
    """The earlier step may have had a factor of its own, which this one then has too."""
    factors = np.where(earlier.before.is_wrong, np.nan_to_num(earlier.before.differences.factor), 1.0)
    right, wrong = pair.reference.before.sketch[pair.theirs] * factors[:, None], pair.before.is_wrong
    misses = lengths(pair.job.before.sketch[pair.own] - right - earlier.job.consumed.sketch[pair.own])
    is_mended = misses <= np.minimum(
        pair.distance * lengths(right), lengths(pair.job.before.sketch[pair.own] - right) / 4
    )
    return bool(np.mean(is_mended[wrong]) > 0.9)


def _divisors(pair: Pair) -> list[Divisor]:
    """Return the numbers by which either run should have divided."""
    found: list[Divisor] = []
    for outline in (pair.job, pair.reference):
        axes, passes = outline.model.axes, outline.passes[0]
        found += syncing.axis_divisors(dict(axes.arranged().grid) | {"ep": axes.sizes.get("ep", 1)})
        found += [Divisor("microbatches", passes.backwards), Divisor("loss-scale", passes.loss_scale)]
    return sorted(dict.fromkeys(found), key=lambda each: each.axis in ("pp", "tp", OTHER_RANKS))


def _factors(pair: Pair, mask: np.ndarray, tolerances: np.ndarray, layouts: list[ParamLayout]) -> list[Cause]:
    """Return a cause for each factor that some of these parameters share, the commonest first."""
    factors, left, causes = pair.before.differences.factor, mask.copy(), []
    is_telling = pair.has_gradient & ~pair.before.is_noise & ~np.isin(pair.own, pair.job.apart)
    while left.any():
        alike = left[:, None] & (
            np.abs(factors[:, None] - factors[left]) <= np.abs(factors[left]) * tolerances[:, None]
        )
        own = alike[:, np.argmax(alike.sum(0))]
        names, tolerance = pair.names(own), float(np.median(tolerances[own]))
        is_all = np.mean(own[is_telling]) > 0.9 and not (is_telling & ~pair.before.is_wrong).any()
        factor = float(f"{np.median(factors[own]):.{max(2, round(-math.log10(tolerance)) + 2)}g}")
        cause = syncing.off_by(names, factor, bool(is_all and (own | ~mask).all()), _divisors(pair), tolerance, layouts)
        assert isinstance(cause.evidence, OffBy)
        if len(pair.reference.model.ranks) > 1:
            cause = dataclasses.replace(cause, evidence=dataclasses.replace(cause.evidence, against="the reference"))
        causes.append(cause)
        left &= ~own
    return causes


def _unsummed_shards(pair: Pair, mask: np.ndarray) -> Cause:
    names, piece = pair.names(mask), pair.params[int(np.argmax(mask))].piece
    axes = [axis for axis, place in zip(piece.axes, piece.places, strict=True) if place[0].endswith("Shard")]
    message = f"the shards of {some(names)} hold only their own rank's samples, as if a reduce-scatter were missing"
    return Cause(CauseKind.NEVER_SUMMED, names, axes=tuple(axes[:1]), evidence=Quoted(CheckName.SYNCED, message))


def _token_weighting(pair: Pair) -> Cause:
    own, theirs = token_weights(pair.job), token_weights(pair.reference)
    assert own is not None and theirs is not None
    if math.isclose(*own, rel_tol=4 * pair.precision.roundoff + 1e-4):
        return based_on(Basis.REFERENCE, Cause(CauseKind.TOKEN_WEIGHTING, evidence=TokenWeights(*theirs)))
    return Cause(CauseKind.TOKEN_WEIGHTING, evidence=TokenWeights(*own))


def _factors_beside_turns(pair: Pair, left: np.ndarray, layouts: list[ParamLayout]) -> list[Cause]:
    """Other weights on the tokens stretch a gradient no more than they turn it. A larger factor is a second fault."""
    found = pair.before.differences
    turns = np.maximum(found.turn, np.median(found.turn[left]))
    is_stretched = left & (np.abs(np.log(np.abs(found.factor))) > 1.5 * turns) & (pair.sizes > FEW_ELEMENTS)
    if np.mean(is_stretched[left]) > 0.5:
        is_stretched = left
    return _factors(pair, is_stretched & np.isfinite(found.factor), np.fmin(turns, 2 * WIDEST), layouts)


def _unexplained(pair: Pair, mask: np.ndarray) -> Cause:
    errors = pair.before.differences.error[mask]
    names = tuple(name for _, name in sorted(zip(-errors, pair.names(mask), strict=True)))
    message = f"the gradients of {some(names)} differ from the reference's by up to {errors.max():.2g} of their norm"
    if not np.isfinite(pair.job.before.norm[pair.own][mask]).all():
        message = f"the gradients of {some(names)} are not finite, and the reference's are"
    if any(each.early_clips for each in pair.job.passes):
        return Cause(CauseKind.CLIPPED_EARLY, names, evidence=RunsDiffer(message, "early-clips"))
    evidence = RunsDiffer(message)
    if any(each.has_routing for each in pair.job.passes):
        evidence = RunsDiffer(message, "routing")
    elif pair.measured is None and np.median(errors) < min(100 * pair.precision.distance, 2 * WIDEST):
        evidence = RunsDiffer(message, "rounding")
    return Cause(CauseKind.UNEXPLAINED, names, evidence=evidence)
