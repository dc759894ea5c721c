"""Finds the causes of one failing call of a clip.

A wrong norm makes all that follows wrong, so the first cause is sought in the order that the clip works. Each later
stage is then set against what the stage before really gave, which shows a second fault and not a consequence.

1. The formula: the clip is called again with one or two non-zero elements, which no mesh can confuse.
2. The counting: one parameter of each kind gets one non-zero element, of another size on every rank. What the ranks
   report is fitted with one operation for each axis, and the fit must also predict the failing value.
3. The trigger: the call is repeated with one thing made ordinary, such as its scale or dtype.
4. The scaling: the factor on each shard is set against the norm.

Every failure gets the whole search, so its cause does not depend on which cases ran before it.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence

from clipcheck.core import reference
from clipcheck.core.causes import Basis, Cause, CauseKind
from clipcheck.core.evidence import NoAnswer, Norms
from clipcheck.core.floats import FORMATS
from clipcheck.core.observation import Observation
from clipcheck.core.probing import Prober, Trigger
from clipcheck.core.rank_states import RanksFailed
from clipcheck.core.verdict import CheckName, Verdict
from clipcheck.diagnosis import norms, scaling
from clipcheck.diagnosis.fields import based_on, located
from clipcheck.diagnosis.judged_call import JudgedCall
from clipcheck.judge.gradients import check_gradients

_GRAVEST_FIRST = (CheckName.NORM, CheckName.NONFINITE, *scaling.CHECKS, CheckName.LOGGED, CheckName.RANKS_AGREE)
CLIP_CHECKS = frozenset(_GRAVEST_FIRST)
"""The checks on one call of a clip."""

_NORM_IS_NO_GUIDE = {CauseKind.OVERFLOW, CauseKind.UNDERFLOW, CauseKind.PRECISION, CauseKind.EPSILON, CauseKind.STALE}
"""After these faults, the norm that the clip used may well differ from the one that it returned."""
_ROUNDING = 4 * FORMATS["bf16"].roundoff
"""A few roundings in the coarsest format. A returned norm may be this far from the one that was used."""


def gravest_check(verdict: Verdict) -> CheckName | None:
    """Return the gravest of the checks on a clip that fail, if any does."""
    return gravest_of(verdict.failed())


def gravest_of(failed: Collection[str]) -> CheckName | None:
    """Return the gravest of the checks on a clip that are among these names, if any is."""
    return next((check for check in _GRAVEST_FIRST if check in failed), None)


def gravest(verdicts: Sequence[Verdict]) -> int | None:
    """Return the index of the first call that fails the gravest check, or None if every call passes by itself."""
    checks = [gravest_check(verdict) for verdict in verdicts]
    return next((checks.index(check) for check in _GRAVEST_FIRST if check in checks), None)


def on_one_rank(cause: Cause) -> Cause:
    """Return the cause, marked as that of the one-rank baseline of a parity case."""
    return based_on(Basis.ONE_RANK, cause)


def diagnose_call(observation: Observation, verdict: Verdict, prober: Prober | None) -> list[Cause]:
    """Return at least one cause of a failing call. The verdict may also hold `repeatable` or `parity`."""
    call = JudgedCall(observation, verdict, prober)
    causes = _first_causes(call)
    if causes[0].kind is CauseKind.NO_NORM:
        causes += _nothing_scaled(call)
    elif CheckName.NORM in call.failed:
        causes += _scaling_by_returned_norm(call, causes[0])
    elif causes[0].kind is CauseKind.SIDE_EFFECT:
        causes += _scaling_by_right_norm(call)
    if CheckName.LOGGED in call.failed and {CheckName.NORM, *scaling.CHECKS} & set(call.failed):
        causes += norms.logged_apart_from_returned(call)
    causes += [cause for cause in scaling.side_effects(call) if cause not in causes]
    return [located(cause, observation.params) for cause in causes]


def _first_causes(call: JudgedCall) -> list[Cause]:
    """Return the causes in the first stage of the clip that fails."""
    failed = call.failed
    try:
        if CheckName.NONFINITE in failed:
            return [norms.nonfinite(call)]
        if CheckName.NORM in failed:
            return norms.explain(call)
        if CheckName.RANKS_AGREE in failed and (causes := _hidden_by_the_bound(call)):
            return causes
        if set(scaling.CHECKS) & set(failed):
            return scaling.side_effects(call)[:1] or [scaling.explain(call, _first_cause)]
    except RanksFailed as failure:
        return [call.cause(CauseKind.UNEXPLAINED, failed[0], NoAnswer(call.quote(failed[0]).message, str(failure)))]
    if CheckName.LOGGED in failed:
        return [norms.logged(call)]
    if CheckName.REPEATABLE in failed:
        return [call.cause(CauseKind.UNREPEATABLE, CheckName.REPEATABLE)]
    if CheckName.RANKS_AGREE in failed:
        return [call.cause(CauseKind.RANK_ROUNDING, CheckName.RANKS_AGREE, Norms(call.norms, call.expected.norm))]
    return [call.cause(CauseKind.UNEXPLAINED, failed[0])]


def _hidden_by_the_bound(call: JudgedCall) -> list[Cause]:
    """A wrong norm can lie within its bound, and then shows only as ranks that disagree. Raises `RanksFailed`.

    That happens in 16 bits, and where the parameter that is miscounted is far smaller than another.
    """
    for variant in call.variants:
        if variant.trigger is Trigger.DTYPE and {CheckName.NORM, CheckName.RANKS_AGREE} <= set(
            call.run(variant).failed
        ):
            return [based_on(Basis.ORDINARY_DTYPE, cause) for cause in norms.explain(call.run(variant))]
    return norms.small_miscount(call)


def _first_cause(call: JudgedCall) -> Cause:
    return _first_causes(call)[0]


def _scaling_alone(observation: Observation) -> JudgedCall:
    """Judge only the scaling. There is no prober, since the first fault would spoil every variant too."""
    readings = [reading._replace(touched=()) for reading in observation.readings]
    alone = dataclasses.replace(observation, readings=readings, flaws=())
    return JudgedCall(alone, check_gradients(alone))


def _scaling_by_returned_norm(call: JudgedCall, first: Cause) -> list[Cause]:
    """Return the cause, if the gradients follow neither the right norm nor the one that was returned."""
    returned = [norm for norm in call.norms if norm is not None and 0 < norm < math.inf]
    if first.kind in _NORM_IS_NO_GUIDE or len(returned) < len(call.norms) or not call.verdict.wrong:
        return []
    norm, expected = min(returned), call.expected
    coefficient = reference.coefficient(norm, expected.max_norm, expected.eps)
    demanded = dataclasses.replace(expected, norm=norm, coefficient=coefficient)
    alone = _scaling_alone(dataclasses.replace(call.observation, expected=demanded))
    if CheckName.GRADS not in alone.failed or (alone.verdict.checks[CheckName.GRADS].error or 0) <= _ROUNDING:
        return []
    cause = scaling.explain(alone, _first_cause)
    # Where ranks return different norms, all that they demand alike is that something is scaled.
    ranks_agree = math.isclose(norm, max(returned), rel_tol=expected.bounds.norm)
    if cause.kind is CauseKind.NOT_SCALED or (ranks_agree and cause.kind is not CauseKind.UNEXPLAINED):
        return [based_on(Basis.RETURNED_NORM, cause)]
    return []


def _scaling_by_right_norm(call: JudgedCall) -> list[Cause]:
    """Return the cause, if the gradients that kept their form do not follow the right norm."""
    if not math.isfinite(call.expected.norm) or not call.verdict.wrong:
        return []
    alone = _scaling_alone(call.observation)
    if CheckName.GRADS not in alone.failed:
        return []
    cause = scaling.explain(alone, _first_cause)
    # A clip that scales the weights in place of the gradients has one fault.
    if cause.kind is CauseKind.NOT_SCALED and any(reading.touched for reading in call.observation.readings):
        return []
    return [cause]


def _nothing_scaled(call: JudgedCall) -> list[Cause]:
    """With no norm to go by, a wrong factor may come from the norm or the scaling. Only a missing one is clear."""
    causes = _scaling_by_right_norm(call)
    return [based_on(Basis.NO_NORM, cause) for cause in causes if cause.kind is CauseKind.NOT_SCALED]
