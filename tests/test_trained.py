"""The trained suite catches what it says it does. The main job shows that control passes it."""

import math

import numpy as np
import pytest

from clipcheck.fixtures.trained import run_trained
from clipcheck.known.wordings import wordings
from tests.conftest import cases


@pytest.mark.parametrize("model", ["transformer", "moe"])
def test_any_one_gradient_scaled_by_1_001_fails(lab, model):
    (case,) = cases(f"trained/fsdp2/L2/fp32/{model}")
    names = sorted(run_trained.observe(lab.bench(), lab.host("control"), case).reference.exact[0].gradients)
    assert len(names) > 10
    results = [lab.run("tests.subjects.trainers:Nudged", case) for _ in names]
    assert [(result.status, "synced" in result.failed) for result in results] == [("fail", True)] * len(names)
    blamed = [[(param.name, param.factor) for param in result.params] for result in results]
    assert blamed == [[(name, pytest.approx(1.001))] for name in names]


def test_a_miscounted_expert_is_explained_where_only_training_shards_it(lab):
    result = lab.run("fault:strided-shard-missed", "trained/ddp4-ep2/L2/fp64/moe")
    assert result.cause == "never-reduced"


def test_shrinking_keeps_the_fault_that_the_failed_check_shows(lab):
    case = "trained/fsdp2-ep2/L2/fp32/moe.clips-odd.frozen-block+2-groups"
    result = lab.run("tests.subjects.trainers:UnfreezesAndMissesTheExpertFactor", case)
    assert result.cause == "stray-gradient"
    assert "`trained/fsdp2-ep2/L2/fp32/moe.clips-odd.frozen-block`" in result.diagnosis
    assert "it is no multiple of that" in result.checks["trajectory"].message
    assert any("it is about nan times that" in text for text in wordings(result))


def test_hidden_gradients_are_read_off_the_update(lab):
    case = "trained/fsdp2/L2/fp32/mlp+3-microbatches"
    right = lab.run("tests.subjects.trainers:Hidden", case)
    assert (right.status, sorted(right.checks)) == ("pass", ["grads", "trajectory"])
    assert lab.run("tests.subjects.trainers:HiddenAndOff", case).failed == ["grads", "trajectory"]
    assert lab.run("tests.subjects.trainers:Hidden", "trained/tp2/L2/fp32/mlp").status == "unsupported"


@pytest.mark.parametrize(
    "case", ["pp2-fsdp2/L2/fp64/mlp+3-microbatches", "tp2/L2/fp64/mlp+partial", "fsdp2-ep2/L1/fp64/moe"]
)
def test_a_bare_function_runs_in_training_with_no_more_code(lab, case):
    assert lab.run("tests.subjects.right:dividing", f"trained/{case}").status == "pass"


def test_logged_norm_under_two_placements(lab):
    both = cases("trained/fsdp2-cp2/L2/fp32/logged-norm*")
    wholes, logged = [], []
    for case in both:
        observed = run_trained.observe(lab.bench(), lab.host("control"), case)
        ranks = observed.steps[0].captures
        shards = {(each.param, each.part.box[0][0][0]): each.values for seen in ranks for each in seen.before}
        wholes.append(np.concatenate([shards[key] for key in sorted(shards)]))
        logged.append({seen.reading.logged for seen in ranks})
    assert wholes[0].any() and wholes[0].tobytes() == wholes[1].tobytes()
    assert logged[0] == logged[1] == {observed.reference.exact[0].norm}

    sharded, replicated = (lab.run("fault:trainer-logs-local-norm", case) for case in both)
    assert sharded.failed == replicated.failed == ["logged"]
    assert math.hypot(*replicated.logged) / math.hypot(*sharded.logged) == pytest.approx(math.sqrt(2))


def test_the_root_of_an_inf_norm_is_caught_under_adam(lab):
    result = lab.run("fault:inf-root", "trained/ddp2-fsdp2/Linf/fp32/inf-norm-adam+string-inf")
    assert ("trajectory" in result.failed, result.norms) == (True, [1.0] * 4)


def test_expert_divide_factor(lab):
    result = lab.run("fault:expert-factor-missing", "trained/fsdp8-ep4/L2/fp64/expert-divide-factor")
    assert [(".experts." in param.name, round(param.factor, 9)) for param in result.params] == [(True, 4)] * 4
    assert lab.run("fault:expert-divide-after", "trained/fsdp4-ep2/L2/fp64/expert-divide-factor").status == "pass"


def test_collectives_in_the_clip_are_counted(lab):
    # One for each sharded axis of each set of placements: (fsdp) and (fsdp, tp).
    assert lab.run("control", "trained/fsdp2-tp2/L3/fp32/layernorm-transformer").collectives == 3


def test_a_fault_in_the_log_does_not_hide_a_mishandled_nan_in_a_later_step(lab):
    result = lab.run("tests.subjects.trainers:LogsLocallyAndAppliesNan", "trained/fsdp2/L2/fp32/mlp.clips-odd.nan")
    assert [cause.kind for cause in result.causes] == ["local-logged", "nonfinite-step"]
