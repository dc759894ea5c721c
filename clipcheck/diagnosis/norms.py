"""Finds out why the returned or the logged norm is wrong."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

from clipcheck.core.causes import Basis, Cause, CauseKind
from clipcheck.core.evidence import Logged, Nonfinite, NoNumber, OnlyWith, OtherValue
from clipcheck.core.probing import Trigger
from clipcheck.core.rank_states import RanksFailed
from clipcheck.core.verdict import CheckName
from clipcheck.diagnosis import counting, formula, triggers
from clipcheck.diagnosis.fields import based_on, furthest, ratio
from clipcheck.diagnosis.judged_call import JudgedCall

_LOCAL_AT_MOST = 1.01
"""A rank's own norm is no larger than the whole one, but for rounding."""


def explain(call: JudgedCall) -> list[Cause]:
    """Return at least one cause of a wrong norm. Raises `RanksFailed`."""
    if missing := [reading.returned for reading in call.observation.readings if reading.norm is None]:
        return [call.cause(CauseKind.NO_NORM, CheckName.NORM, NoNumber(missing[0]))]
    if cause := _other_value(call) or triggers.carried_over(call, CheckName.NORM) or formula.explain(call):
        return [cause]
    if not call.can_probe and (causes := _with_the_l2_norm(call)):
        return causes
    counted = counting.explain(call)
    if counted.is_explained:
        return _with_rank_order(call, counted.causes)
    if cause := _terms_not_joined(call, counted):
        return [cause]
    if cause := triggers.triggered(call, CheckName.NORM):
        return _counted_otherwise(call, cause) or [cause]
    if counted.is_blurred and (cause := formula.imprecise(call, probes_are_blurred=True)):
        return [cause]
    for classes in counting.finer_classes(call.params):
        counted = counting.explain(call, classes)
        if counted.is_explained:
            return counted.causes
    if counted.is_all_once and (cause := formula.imprecise(call, counted.is_blurred)):
        return [cause]
    return counted.causes


def _with_the_l2_norm(call: JudgedCall) -> list[Cause]:
    """A high norm cannot be probed. If the call fails with the L2 norm too, that one can."""
    for variant in call.variants:
        if variant.trigger is Trigger.NORM_ORDER and CheckName.NORM in call.run(variant).failed:
            return [based_on(Basis.ORDINARY_NORM, cause) for cause in explain(call.run(variant))]
    return []


def _terms_not_joined(call: JudgedCall, counted: counting.Counted) -> Cause | None:
    """Probes use Partial(sum), and so cannot predict the value for another reduce op. What they show still holds."""
    shown = counted.causes[0].related
    has_other_op = any(variant.trigger in (Trigger.PARTIAL_AVG, Trigger.PARTIAL_EXTREME) for variant in call.variants)
    return shown if has_other_op and shown and shown.kind is CauseKind.PARTIAL_NOT_SUMMED else None


def _with_rank_order(call: JudgedCall, causes: list[Cause]) -> list[Cause]:
    """Probes keep the order of the ranks, so they cannot show that a miscount needs it."""
    with contextlib.suppress(RanksFailed):
        if call.is_cured_by(Trigger.RANK_ORDER, CheckName.NORM):
            return [_only_with(Trigger.RANK_ORDER, call, cause) for cause in causes]
    return causes


def _counted_otherwise(call: JudgedCall, triggered: Cause) -> list[Cause]:
    """A clip may count wrongly only on the path that one kind of input takes, such as that for bf16."""
    assert isinstance(triggered.evidence, OnlyWith)
    keeping = next(variant.keeping for variant in call.variants if variant.trigger is triggered.evidence.trigger)
    if keeping is None or triggered.kind is CauseKind.OVERFLOW:
        return []
    kept = JudgedCall(call.observation, call.verdict, keeping)
    with contextlib.suppress(RanksFailed):
        for classes in (None, *counting.finer_classes(call.params)):
            if (counted := counting.explain(kept, classes)).is_explained:
                return [dataclasses.replace(cause, related=triggered) for cause in counted.causes]
    return []


def small_miscount(call: JudgedCall) -> list[Cause]:
    """Return a miscount that probes show, although it leaves the norm of this call within its bound."""

    def shown_by(probed: JudgedCall) -> Cause | None:
        first = counting.explain(probed).causes[0]
        return first.related if first.kind is CauseKind.UNEXPLAINED else first

    with contextlib.suppress(RanksFailed):
        if cause := shown_by(call):
            return [cause]
        for variant in call.variants:
            if variant.keeping and call.is_cured_by(variant.trigger, CheckName.RANKS_AGREE):
                cause = shown_by(JudgedCall(call.observation, call.verdict, variant.keeping))
                return [_only_with(variant.trigger, call, cause)] if cause else []
    return []


def _only_with(trigger: Trigger, call: JudgedCall, cause: Cause) -> Cause:
    evidence = OnlyWith(trigger, (), call.quote(call.failed[0]))
    return dataclasses.replace(cause, related=Cause(CauseKind.TRIGGER, evidence=evidence))


def _other_value(call: JudgedCall) -> Cause | None:
    """If the gradients are scaled rightly, the right norm was known, and something else is returned."""
    expected = call.expected
    if {CheckName.GRADS, CheckName.COEFFICIENT} & set(call.failed) or not expected.norm or expected.coefficient >= 1:
        return None
    others: dict[Literal["clipped-norm", "coefficient"], float] = {
        "clipped-norm": expected.norm * expected.coefficient,
        "coefficient": expected.coefficient,
    }
    for which, value in others.items():
        if all(math.isclose(norm or 0, value, rel_tol=2 * expected.bounds.coefficient) for norm in call.norms):
            return call.cause(CauseKind.OTHER_VALUE, CheckName.NORM, OtherValue(which, value, expected.norm))
    return None


def nonfinite(call: JudgedCall) -> Cause:
    """Return how a NaN or an infinity in the gradients was mishandled."""
    ranks = call.verdict.checks[CheckName.NONFINITE].ranks
    if all(norm is not None and math.isfinite(norm) for norm in (call.norms[rank] for rank in ranks)):
        kind = CauseKind.NAN_LOST
    elif len(ranks) < len(call.norms):
        kind = CauseKind.RAISES_UNEVENLY
    else:
        kind = CauseKind.NONFINITE_IGNORED
    shards = [shard for shard in call.observation.before or () if not math.isfinite(shard.values.sum())]
    holders = tuple(sorted({rank for shard in shards for rank in shard.ranks}))
    cause = call.cause(kind, CheckName.NONFINITE, Nonfinite(math.isnan(call.expected.norm), holders, call.norms))
    return dataclasses.replace(cause, parameters=tuple(dict.fromkeys(shard.param for shard in shards)))


def logged(call: JudgedCall) -> Cause:
    """Return why the logged norm is wrong, where the clip is right."""
    return _logged(call, [call.expected.norm] * len(call.norms), is_clip_right=True)


def logged_apart_from_returned(call: JudgedCall) -> list[Cause]:
    """Return the cause, if ranks log something other than the norm that they return."""
    returned = [norm for norm in call.norms if norm is not None and math.isfinite(norm)]
    if len(returned) < len(call.norms):
        return []
    pairs = zip(_logged_values(call), returned, strict=True)
    if all(math.isclose(value, norm, rel_tol=2 * call.expected.bounds.norm) for value, norm in pairs):
        return []
    return [_logged(call, returned, is_clip_right=False)]


def _logged_values(call: JudgedCall) -> tuple[float, ...]:
    return tuple(math.nan if reading.logged is None else reading.logged for reading in call.observation.readings)


def _logged(call: JudgedCall, expected: Sequence[float], is_clip_right: bool) -> Cause:
    values = _logged_values(call)
    pairs = list(zip(values, expected, strict=True))
    is_local = len(set(map(repr, values))) > 1 and not any(value > norm * _LOCAL_AT_MOST for value, norm in pairs)
    evidence = Logged(values, expected[0] if len(set(expected)) == 1 else None, is_clip_right)
    cause = call.cause(CauseKind.LOCAL_LOGGED if is_local else CauseKind.UNEXPLAINED, CheckName.LOGGED, evidence)
    return dataclasses.replace(cause, factor=furthest(ratio(*pair) for pair in pairs))
