"""Finds why a recorded clip is wrong. It cannot be called again, so how it counts is inferred from a few steps."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from clipcheck.core.causes import Basis, Cause, CauseKind
from clipcheck.core.verdict import CheckName, Verdict
from clipcheck.diagnosis import diagnose_call
from clipcheck.diagnosis.fields import based_on
from clipcheck.diagnosis.inferring import infer_counting, infer_formula, left_out
from clipcheck.diagnosis.loss_scale import diagnose_loss_scale
from clipcheck.recording.judging.alone import judge_observation
from clipcheck.recording.judging.clippings import EPSILON, Clipping
from clipcheck.recording.judging.layouts import param_layouts
from clipcheck.recording.judging.snapshots import NORMS

_CLEARLY = 50


def clip_causes(clippings: Sequence[Clipping]) -> list[Cause]:
    """Return why the first of some failing clippings fails. The others, from later steps, narrow the choice."""
    first = clippings[0]
    layouts = param_layouts(first.step.before, first.step.dtypes)
    params = [layout for number, layout in layouts.items() if first.members[number]]
    call = first.observation(first.rows, params)
    verdict = judge_observation(first, call)
    scale = max(passes.loss_scale for passes in first.step.passes)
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
        return (
            infer(seen, clippings, first.p, list(map(_returned, clippings))) or _formula(seen, first) or causes[:1]
        ) + causes[1:]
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
    return bool(infer(Cause(CauseKind.UNEXPLAINED), exact, exact[0].p, list(map(_returned, exact))))


def _is_right_without_those_left_out(clipping: Clipping) -> bool:
    members = clipping.members.copy()
    members[list(clipping.left_out)] = False
    given = dataclasses.replace(clipping, members=members, left_out=())
    return not judge_observation(given, given.observation(given.deciding_rows)).failed()


def _formula(seen: Cause, clipping: Clipping) -> list[Cause]:
    returned, before = {norm for norm in clipping.norms if norm is not None}, clipping.step.before
    norms = clipping.param_norms[clipping.members & before.wholes.exists].tolist()
    if len(returned) > 1 or not norms:
        return []
    return infer_formula(seen, norms, returned.pop(), clipping.p, clipping.expected.bounds.norm)


def _from_factors(seen: Cause, clippings: Sequence[Clipping]) -> list[Cause]:
    """The factor that a rank applied shows the norm that it used, up to max_norm."""
    first = clippings[0]
    factors = [np.where(each.factors < 1, each.factors, math.nan) for each in clippings]
    if first.max_norm is not None:
        return infer(seen, clippings, first.p, [first.max_norm / each - EPSILON for each in factors])
    for p in NORMS if first.first_call.norm_type is None else [first.p]:
        if causes := infer(seen, clippings, p, [1 / each for each in factors], is_scale_free=True):
            return causes
    return []


def infer(
    seen: Cause, clippings: Sequence[Clipping], p: float, norms: Sequence[np.ndarray], is_scale_free: bool = False
) -> list[Cause]:
    """Return the miscounting that gives each rank these norms in these clippings, if just one does."""
    first = clippings[0]
    layouts = param_layouts(first.step.before, first.step.dtypes)
    numbers = [number for number in layouts if first.members[number]]
    calls = [
        each.seen_call(numbers, p, own)
        for each, own in zip(clippings, norms, strict=True)
        if np.array_equal(each.members, first.members)
    ]
    bounds = first.wide_bounds if first.rounding == "none" else first.expected.bounds
    tolerance = 2 * bounds.coefficient + 2 * EPSILON / max(first.expected.norm, EPSILON)
    causes = infer_counting(seen, [layouts[number] for number in numbers], calls, p, tolerance, is_scale_free)
    return [based_on(Basis.OWN_NORMS, each) if each.kind is CauseKind.NEVER_REDUCED else each for each in causes]
