"""The findings of a NumPy clip with one or two faults, on the placements of the quick profile."""

import numpy as np
import pytest

from clipcheck.core.causes import Diagnosis
from clipcheck.core.geometry import REPLICATE
from clipcheck.core.outcome import Judged
from clipcheck.core.param_layout import Role
from clipcheck.core.results import CauseRecord, Result, Run
from clipcheck.diagnosis import diagnose_call
from clipcheck.fixtures import registry
from clipcheck.fixtures.planted.features import features_of
from clipcheck.fixtures.planted.plan import params_of
from clipcheck.fixtures.selection import Selection
from clipcheck.judge.calls import judge_call
from clipcheck.reports import tally
from clipcheck.reports.case_traits import awkwardness
from clipcheck.reports.findings import ranked_findings
from clipcheck.reports.from_outcome import CaseInfo, to_result
from clipcheck.reports.reading import Results, Section
from tests.numpy_ranks.numpy_prober import Call, Clip, right_share

VARIANTS = ("basic", "scalars", "other-dims", "replicated-some", "partial-norms", "plain-beside", "plain-shards")
CASES = [
    case
    for case in registry.all_cases(Selection("quick"))
    if (case.suite, case.p, case.dtype) == ("planted", 2, "fp32") and case.recipe.name in VARIANTS
]


def result_of(case, clip):
    call = Call(clip, tuple(params_of(case, case.recipe.draws[0])))
    observation = call.observe()
    verdict = judge_call(observation)
    causes = diagnose_call(observation, verdict, call) if verdict.failed() else []
    info = CaseInfo(case.id, "mine", "planted", str(case.layout), "2", "fp32", (), tuple(features_of(case)))
    return to_result(info, Judged(verdict, observation, Diagnosis(tuple(causes))), 0)


def findings_with(changes):
    """`changes` gives a parameter's keywords for `right_share`."""
    clip = Clip(share=lambda job, param: right_share(job, param, **changes(param)))
    return ranked_findings(tally.groups_of(Results([Section(Run(), [result_of(case, clip) for case in CASES])]))[0])


def sums_over_the_mesh_unless_replicated(param):
    placement = param.placement
    if placement.plain or set(placement.places) == {REPLICATE}:
        return {}
    return {"add_terms": False, **dict.fromkeys(placement.axes, np.sum)}


def also_sums_a_replicated_gradient_over_fsdp(param):
    return sums_over_the_mesh_unless_replicated(param) or ({} if param.placement.plain else {"fsdp": np.sum})


def test_the_fault_that_production_would_meet_comes_first():
    first, *others = findings_with(also_sums_a_replicated_gradient_over_fsdp)
    assert first.title == "Counted more than once, (Shard(0), Replicate) along `tp`"
    assert first.example.id == "planted/fsdp2-tp2/L2/fp32/basic"
    assert "once for each rank of `tp`" in first.example.diagnosis
    assert sorted((finding.example.cause, finding.site.axis) for finding in others) == [
        *(("over-counted", axis) for axis in ("cp", "ddp", "fsdp")),
        ("partial-not-summed", ""),
    ]


def test_a_finding_is_not_led_by_a_layout_that_is_right():
    wrong = {"status": "fail", "norm": "2", "dtype": "fp32", "impl": "mine", "cause": "no-norm"}
    wrong["causes"] = [CauseRecord(kind="no-norm", sentence="It returns no norm.")]
    baseline = Result(id="parity/ddp2/L2/fp32/basic", suite="parity", layout="ddp2", failed=["parity"], **wrong)
    own = Result(id="planted/fsdp4/L2/fp32/basic", suite="planted", layout="fsdp4", failed=["norm", "grads"], **wrong)
    (finding,) = ranked_findings(tally.groups_of(Results([Section(Run(), [baseline, own])]))[0])
    assert finding.example.id == own.id


@pytest.mark.parametrize("case", [case for case in CASES if case.id.endswith("/basic")], ids=lambda case: case.id)
def test_a_basic_case_counts_as_ordinary(case):
    assert awkwardness(result_of(case, Clip())) == 0


def along(role, operation):
    return lambda param: {axis: operation for axis in param.axes if param.roles[axis] is role}


@pytest.mark.parametrize(
    ("changes", "axes"),
    [
        (along(Role.STAGE, None), ["pp"]),
        (along(Role.SPLIT, None), ["", "ep", "fsdp", "tp"]),
        (along(Role.SPLIT, np.mean), [""]),
        (lambda param: along(Role.REPLICA, np.sum)(param) if param.placement.plain else {}, ["", ""]),
    ],
    ids=["stage-local", "no reduction", "mean over shards", "plain summed over its stage"],
)
def test_one_fault_gives_a_few_findings(changes, axes):
    assert sorted(finding.site.axis for finding in findings_with(changes)) == axes
