"""Finds out what a clip did with its norm. The factor that it applied to each shard is already on record."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from clipcheck.core import evidence as ev
from clipcheck.core import reference
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.scalings import ScaledPiece
from clipcheck.core.shards import ClippedShard, root
from clipcheck.core.verdict import CheckName
from clipcheck.diagnosis import triggers
from clipcheck.diagnosis.fields import furthest, ratio
from clipcheck.diagnosis.fitting import joined
from clipcheck.diagnosis.formula import narrower_format
from clipcheck.diagnosis.judged_call import Diagnose, JudgedCall
from clipcheck.diagnosis.one_factor import OneFactor

CHECKS = (CheckName.GRADS, CheckName.COEFFICIENT, CheckName.UNTOUCHED, CheckName.REPLICAS_AGREE)
"""The checks on the scaling, the gravest first."""

_Clipped = ClippedShard | ScaledPiece
_Factors = Sequence[tuple[_Clipped, float]]


def side_effects(call: JudgedCall) -> list[Cause]:
    """Return a cause if the clip wrote outside the gradients, and one if it did more to them than scale."""
    causes = []
    if CheckName.UNTOUCHED in call.failed and any(reading.touched for reading in call.observation.readings):
        causes.append(call.cause(CauseKind.SIDE_EFFECT, CheckName.UNTOUCHED))
    if CheckName.GRADS in call.failed and call.observation.flaws:
        names = tuple(dict.fromkeys(flaw.param for flaw in call.observation.flaws))
        cause = call.cause(CauseKind.SIDE_EFFECT, CheckName.GRADS)
        causes.append(dataclasses.replace(cause, parameters=names, factor=None))
    return causes


def explain(call: JudgedCall, diagnose: Diagnose) -> Cause:
    """Return why the gradients are wrongly scaled, in a call with no side effect. Raises `RanksFailed`."""
    expected, clipped, summaries = call.expected, call.observation.clipped, call.observation.scaled
    check = next(name for name in CHECKS if name in call.failed)
    if cause := triggers.carried_over(call, check):
        return cause
    shards: list[_Clipped] = [*(shard for shard in clipped if shard.before.any()), *summaries]
    if check is CheckName.REPLICAS_AGREE:
        return _copies_differ(call, shards)
    if not all(math.isfinite(shard.size_after) for shard in [*clipped, *shards]):
        setting = ev.Scaling(expected.norm, expected.max_norm, expected.eps, expected.coefficient, math.inf)
        return call.cause(CauseKind.NONFINITE_SCALING, check, setting)
    if not shards:
        return call.cause(CauseKind.UNEXPLAINED, check)
    factors = [(shard, shard.factor) for shard in shards]
    slack = max(expected.bounds.element(shard.dtype) for shard in shards)
    main = max(shards, key=lambda shard: shard.size_after).factor  # the least blurred by subnormals
    if all(shard.is_scaled_by(main, slack) for shard in shards):
        return OneFactor(call, check, main, slack, diagnose).explain()
    if all(shard.is_scaled_by(factor, slack) for shard, factor in factors):
        return _many_factors(call, check, factors, slack)
    error = call.verdict.checks[CheckName.GRADS].error
    if error and narrower_format(error, expected.dtype) and not any(shard.is_untouched for shard in shards):
        return call.cause(CauseKind.PRECISION, check, ev.RoundedElements(error))
    return triggers.triggered(call, check) or call.cause(CauseKind.UNEVEN, check)


def _copies_differ(call: JudgedCall, shards: Sequence[_Clipped]) -> Cause:
    check = CheckName.REPLICAS_AGREE
    idle = next((shard for shard in shards if shard.is_untouched), None)
    if idle is None or CheckName.RANKS_AGREE in call.failed:
        return call.cause(CauseKind.RANK_ROUNDING, check)
    cause = call.cause(CauseKind.UNEVEN, check, ev.IdleCopy(call.quote(check).message))
    return dataclasses.replace(cause, parameters=(idle.param,), ranks=idle.ranks)


def _many_factors(call: JudgedCall, check: CheckName, factors: _Factors, slack: float) -> Cause:
    """Each shard is scaled as a whole, but not all by the same factor."""
    coefficient = call.expected.coefficient
    wrong = [pair for pair in factors if not math.isclose(pair[1], coefficient, rel_tol=slack)] or factors
    ranks = {rank for shard, _ in wrong for rank in shard.ranks}
    is_whole_ranks = len(wrong) == sum(not ranks.isdisjoint(shard.ranks) for shard, _ in factors)
    extent: ev.Extent = "parameters"
    if is_whole_ranks and len(wrong) < len(factors):
        extent = "ranks"
    elif not is_whole_ranks and len(ranks) < len(call.norms):
        extent = "both"
    lowest, highest = min(factor for _, factor in wrong), max(factor for _, factor in wrong)
    evidence: ev.ScalingEvidence
    if lowest == highest == 1 and len(wrong) < len(factors):
        evidence = ev.Unscaled(extent)
    elif _follows_own_norm(call, factors, slack, lambda shard: shard.param):
        evidence = ev.OwnNorm("parameter")
    elif _follows_own_norm(call, factors, slack, lambda shard: shard.ranks):
        evidence = ev.OwnNorm("rank")
    else:
        evidence = ev.ManyFactors(
            extent, lowest, lowest if math.isclose(lowest, highest, rel_tol=slack) else highest, coefficient
        )
    return dataclasses.replace(
        call.cause(CauseKind.UNEVEN, check, evidence),
        parameters=tuple(dict.fromkeys(shard.param for shard, _ in wrong)),
        factor=furthest([ratio(lowest, coefficient), ratio(highest, coefficient)]),
        ranks=tuple(sorted(ranks)),
    )


def _follows_own_norm(call: JudgedCall, factors: _Factors, slack: float, key: Callable[[_Clipped], Hashable]) -> bool:
    """Return whether each shard is clipped by the norm of the shards that share its key."""
    expected, p = call.expected, call.expected.p
    powers: dict[Hashable, dict[Hashable, float]] = {}
    for shard, _ in factors:
        powers.setdefault(key(shard), {})[shard.param, shard.replica] = shard.power(p)
    norms = {owner: float(root(joined(list(shares.values()), p), p)) for owner, shares in powers.items()}
    fitted = [reference.coefficient(norms[key(shard)], expected.max_norm, expected.eps) for shard, _ in factors]
    return bool(np.allclose(fitted, [factor for _, factor in factors], rtol=2 * slack, atol=0))
