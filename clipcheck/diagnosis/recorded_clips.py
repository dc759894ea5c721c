"""Finds why a recorded clip is wrong. It cannot be called again, so how it counts is inferred from a few steps."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from clipcheck.core.causes import Basis, Cause, CauseKind
from clipcheck.core.evidence import NormMultiple, NormsAveraged, OtherCoefficient, Quoted
from clipcheck.core.recording_format import NORMS
from clipcheck.core.verdict import CheckName, Verdict
from clipcheck.diagnosis import diagnose_call
from clipcheck.diagnosis.fields import based_on
from clipcheck.diagnosis.inferring import SeenCall, infer_counting, infer_formula, left_out
from clipcheck.diagnosis.loss_scale import diagnose_loss_scale
from clipcheck.diagnosis.recorded_gradients import transformed_in_parts
from clipcheck.judge.joining.clippings import EPSILON, Clipping, norm_of_powers
from clipcheck.judge.joining.layouts import param_layouts
from clipcheck.judge.pair_checks import check_parity
from clipcheck.judge.pairs import StepPair
from clipcheck.judge.step_checks import CheckedStep
from clipcheck.judge.step_checks.clips import judge_clipping

_CLEARLY = 50
"""A norm that is this many times its fp32 bound off was not computed rightly in fp32."""


def clip_causes(clippings: Sequence[Clipping]) -> list[Cause]:
    """Return why the first of some failing clippings fails. The others, from later steps, narrow the choice."""
    first = clippings[0]
    layouts = param_layouts(first.step)
    params = [layout for number, layout in layouts.items() if first.members[number]]
    call = first.observation(first.rows, params)
    verdict = judge_clipping(first, call)
    scale = first.step.loss_scale
    if causes := diagnose_loss_scale(call, verdict, scale, lambda: Verdict({})):
        if first.first_call.loss_scale == 1 and causes[0].kind is CauseKind.CLIPPED_BEFORE_UNSCALE:
            return [dataclasses.replace(causes[0], kind=CauseKind.UNSCALED_TWICE, factor=1 / scale)]
        return causes
    failed = verdict.failed()
    seen = Cause(CauseKind.UNEXPLAINED, dtype=call.expected.dtype, ranks=verdict.checks[failed[0]].ranks)
    if first.left_out and _is_right_without_those_left_out(first):
        return left_out(seen, [layouts[number] for number in first.left_out], params)
    causes = diagnose_call(call, verdict, None)
    if CheckName.NORM in failed and causes[0].kind is CauseKind.UNEXPLAINED:
        inferred = _infer(seen, clippings, first.p, list(map(_returned, clippings)))
        inferred = inferred or _averaged(seen, clippings) or _formula(seen, first)
        return (inferred or _multiple_by_hand(seen, first) or causes[:1]) + causes[1:]
    if CheckName.COEFFICIENT in failed and CheckName.NORM not in failed:
        return _from_factors(seen, clippings) or causes
    return causes


def _returned(clipping: Clipping) -> np.ndarray:
    return np.array([math.nan if norm is None else norm for norm in clipping.norms])


def is_clearly_off_in_32_bits(clipping: Clipping) -> bool:
    """Return whether a norm of 16-bit gradients was returned in more bits, and is far outside the bound of those."""
    if not clipping.ends_in_32_bits:
        return False
    error = np.nanmax(np.abs(_returned(clipping) / clipping.expected.norm - 1))
    return bool(error > _CLEARLY * (clipping.wide_bounds.coefficient + EPSILON / clipping.expected.norm))


def miscounts_in_32_bits(clippings: Sequence[Clipping]) -> bool:
    """Return whether one miscounting gives the norms of several steps as closely as fp32 holds them.

    Roundings to 16 bits on the way could make each of those errors, but would not match a miscounting again and again.
    """
    if len(clippings) < 2:
        return False
    exact = [dataclasses.replace(clipping, rounding="none") for clipping in clippings]
    return bool(_infer(Cause(CauseKind.UNEXPLAINED), exact, exact[0].p, list(map(_returned, exact))))


def _is_right_without_those_left_out(clipping: Clipping) -> bool:
    members = clipping.members.copy()
    members[list(clipping.left_out)] = False
    given = dataclasses.replace(clipping, members=members, left_out=())
    return not judge_clipping(given).failed()


def _averaged(seen: Cause, clippings: Sequence[Clipping]) -> list[Cause]:
    """Return the cause, if ranks hold different parameters, and each returns the mean of the norms of their own."""
    for clipping in clippings:
        before, rows, p = clipping.step.before, clipping.rows, clipping.p
        powers = before.powers[rows, before.norms.index(p)]
        own = [norm_of_powers(powers[before.rank[rows] == rank], p) for rank in range(len(clipping.calls))]
        if not np.allclose(_returned(clipping), np.mean(own), rtol=2 * clipping.expected.bounds.norm, atol=0):
            return []
    first = clippings[0]
    holders = np.bincount(first.step.before.param[first.rows], minlength=len(first.members))
    if not (names := first.step.model.names(first.members & (holders > 0) & (holders < len(first.calls)))):
        return []
    returned, expected = float(_returned(first)[0]), first.expected.norm
    axes = ("ep",) if "ep" in first.step.model.axes.sizes else ()
    cause = dataclasses.replace(seen, kind=CauseKind.REDUCE_OP, parameters=names, axes=axes, factor=returned / expected)
    return [dataclasses.replace(cause, evidence=NormsAveraged(returned, expected))]


def _formula(seen: Cause, clipping: Clipping) -> list[Cause]:
    returned, before = {norm for norm in clipping.norms if norm is not None}, clipping.step.before
    norms = clipping.param_norms[clipping.members & before.wholes.exists].tolist()
    if len(returned) > 1 or not norms:
        return []
    return infer_formula(seen, norms, returned.pop(), clipping.p, clipping.expected.bounds.norm)


def _multiple_by_hand(seen: Cause, clipping: Clipping) -> list[Cause]:
    """Return the cause, if a hand-written clip's norm is the same short multiple of the true one on every rank."""
    ratios = _returned(clipping) / clipping.expected.norm
    ratio = float(f"{ratios[0]:.2g}")
    is_a_multiple = np.allclose(ratios, ratio, rtol=1e-4, atol=0)
    if clipping.first_call.function or clipping.max_norm is None or not is_a_multiple or not ratio > 0:
        return []
    evidence = NormMultiple(ratio, clipping.max_norm)
    return [dataclasses.replace(seen, kind=CauseKind.THRESHOLD, factor=1 / ratio, evidence=evidence)]


def _from_factors(seen: Cause, clippings: Sequence[Clipping]) -> list[Cause]:
    """The factor that a rank applied shows the norm that it used, up to max_norm."""
    first = clippings[0]
    factors = list(map(_active_factors, clippings))
    if first.max_norm is not None:
        return _infer(seen, clippings, first.p, [first.max_norm / factor - EPSILON for factor in factors])
    for p in NORMS if first.first_call.norm_type is None else [first.p]:
        if causes := _infer(seen, clippings, p, [1 / factor for factor in factors], is_scale_free=True):
            return causes
    return []


def _infer(
    seen: Cause, clippings: Sequence[Clipping], p: float, norms: Sequence[np.ndarray], is_scale_free: bool = False
) -> list[Cause]:
    """Return the miscounting that gives each rank these norms in these clippings, if just one does."""
    first = clippings[0]
    layouts = param_layouts(first.step)
    numbers = [number for number in layouts if first.members[number]]
    calls = [
        _seen_call(clipping, numbers, p, norms_of_ranks)
        for clipping, norms_of_ranks in zip(clippings, norms, strict=True)
        if np.array_equal(clipping.members, first.members)
    ]
    bounds = first.wide_bounds if first.rounding == "none" else first.expected.bounds
    tolerance = 2 * bounds.coefficient + 2 * EPSILON / max(first.expected.norm, EPSILON)
    causes = infer_counting(seen, [layouts[number] for number in numbers], calls, p, tolerance, is_scale_free)
    return [based_on(Basis.OWN_NORMS, cause) if cause.kind is CauseKind.NEVER_REDUCED else cause for cause in causes]


def _seen_call(clipping: Clipping, numbers: Sequence[int], p: float, norms: np.ndarray) -> SeenCall:
    """Return the powers of some parameters on each rank, beside these norms."""
    before, tables = clipping.step.before, []
    for powers in (before.powers, before.own_powers):
        table = np.zeros((len(clipping.members), len(clipping.calls)))
        table[before.param, before.rank] = powers[:, before.norms.index(p)]
        tables.append(table[list(numbers)])
    return SeenCall(tables[0], tables[1], norms)


def _active_factors(clipping: Clipping) -> np.ndarray:
    return np.where(clipping.factors < 1, clipping.factors, math.nan)


def other_clip_causes(steps: Sequence[tuple[CheckedStep, StepPair]]) -> list[Cause]:
    """Return why the reference's gradients were clipped otherwise, in steps where the job alone shows no fault."""
    _, pair = steps[0]
    job, reference = pair.job, pair.reference
    seen = Cause(CauseKind.UNEXPLAINED, dtype=pair.precision.dtype)
    if (lost := pair.after.is_wrong & ~job.consumed.exists[pair.in_job]).any():
        return [Cause(CauseKind.LOST_GRADIENT, pair.names(lost))]
    if causes := _miscounted_by_hand(seen, steps):
        return causes
    wrong = pair.after.is_wrong & ~pair.before.is_noise
    is_turned = wrong & (pair.after.differences.angle > pair.rtol)
    if is_turned.any() and (causes := transformed_in_parts(pair, is_turned, _is_transformed_alike(pair))):
        return causes
    if not wrong.any() or is_turned.any():
        return [
            dataclasses.replace(seen, evidence=Quoted(CheckName.PARITY, check_parity(pair)[CheckName.PARITY].message))
        ]
    factors = (job.consumed.norm / job.before.norm)[pair.in_job][wrong]
    expected = float(np.median((reference.consumed.norm / reference.before.norm)[pair.in_reference][wrong]))
    evidence = OtherCoefficient(float(factors.min()), float(factors.max()), expected)
    seen = dataclasses.replace(seen, factor=float(np.median(factors)) / expected, evidence=evidence)
    if wrong[pair.is_telling].all() and math.isclose(evidence.lowest, evidence.highest, rel_tol=pair.coefficient_bound):
        is_unscaled = math.isclose(evidence.lowest, 1, rel_tol=1e-6)
        return [dataclasses.replace(seen, kind=CauseKind.NOT_SCALED if is_unscaled else CauseKind.THRESHOLD)]
    return [dataclasses.replace(seen, kind=CauseKind.UNEVEN, parameters=pair.names(wrong))]


def _is_transformed_alike(pair: StepPair) -> np.ndarray:
    """Return whether both runs turn each gradient. Muon begins with a norm, and so looks like a clip."""
    are_turned = []
    for outline, numbers in ((pair.job, pair.in_job), (pair.reference, pair.in_reference)):
        before, after = (wholes.sketch[numbers] for wholes in (outline.before, outline.consumed))
        directions = [sketch / np.linalg.norm(sketch, axis=1, keepdims=True) for sketch in (before, after)]
        are_turned.append(np.linalg.norm(directions[0] - directions[1], axis=1) > pair.rtol)
    return are_turned[0] & are_turned[1]


def _miscounted_by_hand(seen: Cause, steps: Sequence[tuple[CheckedStep, StepPair]]) -> list[Cause]:
    """The norm that the reference's clip leaves is max_norm, and so each rank's factor shows the norm that it used."""
    clippings, limits = [], []
    for checked, pair in steps:
        if pair.reference.clipped_norm is None:
            continue
        if len(checked.clippings) != 1 or checked.clippings[0].max_norm is not None or pair.job.norms:
            return []
        clippings.append(checked.clippings[0])
        limits.append(pair.reference.clipped_norm.values)
    for p in NORMS if clippings else ():
        norms = [limit[p] / _active_factors(clipping) for limit, clipping in zip(limits, clippings, strict=True)]
        if not math.isnan(limits[0][p]) and (causes := _infer(seen, clippings, p, norms)):
            return causes
    return []
