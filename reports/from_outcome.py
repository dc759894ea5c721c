"""The one way from what became of a case to its line in the results."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clipcheck.core import results
from clipcheck.core.causes import Cause, CauseKind, Diagnosis
from clipcheck.core.floats import furthest
from clipcheck.core.geometry import Grid
from clipcheck.core.observation import Observation
from clipcheck.core.outcome import Broken, Judged, NotJudged, Outcome, StepSummary
from clipcheck.core.scripts import Script
from clipcheck.core.secrets import masked
from clipcheck.core.verdict import Check, CheckName, Verdict
from clipcheck.reports import advice_text, cause_forms, cause_text
from clipcheck.reports.cause_text import fixes

MOST_PARAMS = 12
_NO_SCRIPT = Script()


class CaseInfo(NamedTuple):
    """What a result says of a case, whatever became of it."""

    id: str
    impl: str
    suite: str
    layout: str
    norm: str
    dtype: str
    mesh: Grid
    features: tuple[str, ...] = ()
    mesh_ranks: tuple[int, ...] = ()


def to_result(
    case: CaseInfo,
    outcome: Outcome,
    seconds: float,
    bitwise: bool | Collection[CheckName] = False,
    script: Script = _NO_SCRIPT,
) -> results.Result:
    """Return the record of a case. Where `bitwise` holds, a check that is only within its bound has failed."""
    fields: dict[str, Any]
    if isinstance(outcome, NotJudged):
        fields = outcome._asdict()
    elif isinstance(outcome, Broken):
        fields = _of_failure(outcome)
    else:
        fields = _of_verdict(outcome, bitwise, script)
    return results.Result(**case._asdict(), seconds=round(seconds, 4), **fields)


def _of_failure(outcome: Broken) -> dict[str, Any]:
    failure = outcome.failure
    ranks = [
        results.RankRecord(rank=each.rank, state=each.state, detail=each.detail, stack=each.stack, output=each.output)
        for each in failure.ranks
    ]
    return {"status": failure.status, "trouble": str(failure), "ranks": ranks, **_of_diagnosis(outcome.diagnosis)}


def _of_verdict(outcome: Judged, bitwise: bool | Collection[CheckName], script: Script) -> dict[str, Any]:
    verdict, failed = outcome.verdict, outcome.verdict.failed(bitwise)
    fields: dict[str, Any] = {
        "status": "fail" if failed else "pass",
        "failed": [name.value for name in failed],
        "checks": {name.value: _check(check, name in failed) for name, check in verdict.checks.items()},
        "params": _worst_params(verdict, outcome.shown, _nonfinite_params(outcome)),
        "first_step": {
            name.value: _check(each.check, False, each.values, each.expected)
            for name, each in outcome.first_step.items()
        },
        "steps": list(map(_step, outcome.steps)),
        "calls": _telling_calls(outcome.calls),
        **outcome.wholes._asdict(),
        "advice": [
            results.AdviceRecord(
                kind=each.kind.value, title=advice_text.TITLES[each.kind], sentence=advice_text.sentence(each)
            )
            for each in outcome.advice
        ],
    }
    if outcome.shown is not None:
        fields |= _of_observation(outcome.shown, verdict)
        fields["collectives"] = max(reading.collectives for reading in outcome.shown.readings)
    if failed:
        diagnosis = outcome.diagnosis if verdict.failed() else Diagnosis((Cause(CauseKind.NOT_BITWISE),))
        fields |= _of_diagnosis(diagnosis, script)
        output = outcome.output.items()
        fields["ranks"] = [
            results.RankRecord(rank=rank, state="returned", output=masked(text)) for rank, text in output
        ]
    return fields


def _check(
    check: Check | None, failed: bool, values: Sequence[float | None] = (), expected: float | None = None
) -> results.CheckRecord:
    if check is None:
        return results.CheckRecord(values=values, due=expected)
    return results.CheckRecord(
        grade=check.grade.value,
        error=check.error,
        bound=check.bound,
        ulps=check.ulps,
        message=masked(check.message) if failed else "",
        ranks=check.ranks,
        values=values,
        due=expected,
    )


def _of_observation(shown: Observation, verdict: Verdict) -> dict[str, Any]:
    expected, readings = shown.expected, shown.readings
    return {
        "expected": results.ExpectedRecord(
            norm=expected.norm, coefficient=expected.coefficient, max_norm=expected.max_norm
        ),
        "norms": [reading.norm for reading in readings],
        "logged": [reading.logged for reading in readings],
        "coefficients": [verdict.coefficients.get(rank) for rank in range(len(readings))],
    }


def to_call(number: int, call: Observation, verdict: Verdict) -> results.CallRecord:
    """Return the record of one among several calls."""
    failed = {name.value: verdict.checks[name].ranks for name in verdict.failed()}
    return results.CallRecord(number=number, failed=failed, **_of_observation(call, verdict))


def _telling_calls(calls: Sequence[tuple[Observation, Verdict]]) -> list[results.CallRecord]:
    """Return each call that is the first to fail some check, or else the last. A single call needs no such record."""
    if len(calls) < 2:
        return []
    first_to_fail: dict[CheckName, int] = {}
    for index, (_, verdict) in enumerate(calls):
        for name in verdict.failed():
            first_to_fail.setdefault(name, index)
    return [to_call(index + 1, *calls[index]) for index in sorted(set(first_to_fail.values())) or [len(calls) - 1]]


def _step(step: StepSummary) -> results.StepRecord:
    return results.StepRecord(
        norm=step.norm,
        loss=step.loss,
        due_norm=step.expected_norm,
        due_loss=step.expected_loss,
        logged=furthest(step.logged, step.norm),
    )


def _nonfinite_params(outcome: Judged) -> dict[str, str]:
    """Return "NaN" or "inf" for each parameter whose gradient came to a call with one."""
    calls = [call for call, _ in outcome.calls] or ([outcome.shown] if outcome.shown else [])
    held = {}
    for call in calls:
        for shard in () if math.isfinite(call.expected.norm) else call.before or ():
            if not np.isfinite(shard.values).all():
                held[shard.param] = "NaN" if np.isnan(shard.values).any() else "inf"
    return held


def _worst_params(
    verdict: Verdict, shown: Observation | None, nonfinite: Mapping[str, str]
) -> list[results.ParamRecord]:
    """Return the parameters that hold NaN or inf, and those outside their bounds or else the one furthest off."""
    placements = {param.name: param.placement for param in shown.params} if shown else {}
    worst = sorted(verdict.params, key=lambda name: (name not in verdict.wrong, -verdict.params[name]))
    names = dict.fromkeys([*nonfinite, *worst[: max(1, len(verdict.wrong))]])
    return [
        results.ParamRecord(
            name=name,
            placement=str(placements.get(name, "")),
            error=verdict.params.get(name),
            ranks=list(verdict.wrong.get(name, ())),
            factor=next(iter(verdict.wrong.get(name, {}).values()), None),
            holds=nonfinite.get(name, ""),
        )
        for name in list(names)[:MOST_PARAMS]
    ]


def _of_diagnosis(diagnosis: Diagnosis, script: Script = _NO_SCRIPT) -> dict[str, Any]:
    causes = [
        results.CauseRecord(
            kind=cause.kind.value,
            sentence=cause_text.sentence(cause),
            fix=fixes.fix_words(cause, script),
            site=fixes.site_words(cause, script),
            detail=cause_text.detail(cause),
            form=cause_forms.form(cause),
            parameters=list(cause.parameters),
            placement=cause.placement,
            axes=list(cause.axes),
            factor=None if cause.factor is None else float(cause.factor),
            dtype=cause.dtype,
            exception=cause.exception,
            ranks=[int(rank) for rank in cause.ranks],
            simpler_case=cause.simpler_case.id if cause.simpler_case else "",
            simpler_features=cause.simpler_case.features if cause.simpler_case else (),
        )
        for cause in diagnosis.causes
    ]
    if not causes:
        return {"diagnosis_error": diagnosis.error}
    return {
        "causes": causes,
        "cause": causes[0].kind,
        "cause_detail": causes[0].detail,
        "diagnosis": " Also: ".join(cause.sentence for cause in causes),
        "diagnosis_error": diagnosis.error,
    }
