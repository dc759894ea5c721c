"""The training judge, and the causes of a failing step."""

import dataclasses
import math
import pickle

import numpy as np
import pytest

from clipcheck.core.causes import Basis
from clipcheck.core.evidence import OffBy
from clipcheck.core.geometry import shard
from clipcheck.core.observation import RankCapture, Reading
from clipcheck.diagnosis import StepSetup, diagnose_step
from clipcheck.diagnosis.factors import axis_divisors, matching_divisors, off_by
from clipcheck.judge.calls import judge_call
from clipcheck.judge.training import JudgedRun, judge_run
from clipcheck.reports.cause_text import sentence
from tests.numpy_ranks import numpy_faults as faults
from tests.numpy_ranks.numpy_prober import Call, Clip, causes_of, lay_out
from tests.numpy_ranks.numpy_training import (
    GRID,
    MAX_NORM,
    MICROBATCHES,
    PARAMS,
    RUN,
    STEPS,
    TRAINED,
    Trainer,
    backward,
    reference_run,
)

SUMS_COPIES = Clip(**faults.counting({"": {"ddp": np.sum}}))
IN_FP16 = dataclasses.replace(RUN, reduce_dtypes={"bias": "fp16"})


def doubled(name, rank, part):
    return 2


def overflowing(name, rank, part):
    return math.inf if (name, part.rank, part.microbatch) == ("bias", 0, 0) else 1


def contributions(step, weights):
    _, parts = backward(weights, step, "fp64")
    return [part._replace(gradients={name: part.gradients[name] for name in TRAINED}) for part in parts]


def planted(clip):
    call = Call(clip, PARAMS[:2])
    return lambda: (judge_call(call.observe()), causes_of(call))


def judged(run, history):
    with np.errstate(invalid="ignore"):
        return JudgedRun(run, history, judge_run(run, PARAMS, history))


def first_failure(trainer, run=RUN, on_planted=lambda: None):
    def with_threshold(max_norm, steps):
        return judged(reference_run(max_norm), trainer.history(max_norm)[:steps])

    with np.errstate(invalid="ignore"):
        trial = judged(run, trainer.history())
    step = trial.first_failure
    setup = StepSetup(dict(GRID), [MICROBATCHES] * STEPS, contributions, on_planted, with_threshold)
    causes = diagnose_step(trial, step.number, setup)
    assert [sentence(cause) for cause in pickle.loads(pickle.dumps(causes))] == [sentence(cause) for cause in causes]
    return step, causes


@pytest.mark.parametrize("shows_gradients", [True, False])
def test_a_right_run_passes_every_check(shows_gradients):
    steps = judge_run(RUN, PARAMS, Trainer(shows_gradients=shows_gradients).history())
    assert [step.verdict.failed() for step in steps] == [[], [], []]
    assert all({"norm", "grads", "trajectory"} <= set(step.verdict.checks) for step in steps)
    assert ("synced" in steps[0].verdict.checks) == shows_gradients
    assert all(step.coefficient < 1 for step in RUN.exact)


def test_a_clip_is_not_blamed_for_the_gradients_that_it_was_given():
    steps = judge_run(RUN, PARAMS, Trainer(weigh=lambda name, rank, part: 1 + (name == "bias")).history())
    assert steps[0].verdict.failed() == ["synced", "trajectory"]
    assert list(steps[0].verdict.wrong) == ["bias"]
    assert list(steps[1].verdict.checks) == ["trajectory"]


def test_gradients_that_are_off_by_one_part_in_10_000_fail():
    steps = judge_run(RUN, PARAMS, Trainer(weigh=lambda name, rank, part: 1.0001).history())
    assert "synced" in steps[0].verdict.failed()


ONE_FAULT = {
    "sum for mean": (
        Trainer(weigh=doubled),
        "gradient-factor",
        "Every gradient is 2 times what one device gives, before any clipping. "
        "2 is the size of `ddp`, or the size of `fsdp`.",
        {"factor": 2, "axes": ("ddp",)},
    ),
    "divided twice": (
        Trainer(weigh=lambda name, rank, part: 1 / 3 if name == "bias" else 1),
        "gradient-factor",
        "`bias` are 1/3 times what one device gives, before any clipping. 3 is the number of microbatches.",
        {"factor": 1 / 3, "parameters": ("bias",), "placement": "(Replicate, Shard(0)) on (ddp, fsdp)", "axes": ()},
    ),
    "no all-reduce": (
        Trainer(weigh=lambda name, rank, part: int(rank // 2 == part.rank // 2)),
        "never-summed",
        "never summed over `ddp`",
        {"parameters": TRAINED, "axes": ("ddp",)},
    ),
    "trains frozen": (Trainer(trained=(*TRAINED, "frozen")), "stray-gradient", "frozen", {"parameters": ("frozen",)}),
    "loses a gradient": (Trainer(trained=("weight",)), "lost-gradient", "No rank has", {"parameters": ("bias",)}),
    "drops a microbatch": (
        Trainer(weigh=lambda name, rank, part: int(part.microbatch != 1)),
        "microbatches-dropped",
        "microbatch 2 of 3",
        {},
    ),
    "mean of means": (Trainer(weigh=lambda name, rank, part: 4.5 / part.tokens), "token-weighting", "to 2.25", {}),
    "no zero_grad": (Trainer(clears=False), "stale", "not cleared", {}),
    "own loss scale": (Trainer(weigh=doubled, loss_scales=(4, 4, 2, 4)), "overflow-disagreement", "2 on rank 2", {}),
    "clips twice": (Trainer(Clip(**faults.SCALED_TWICE)), "scaled-twice", "applied twice", {}),
    "skips bias": (Trainer(Clip(**faults.SKIPS_BIAS)), "uneven", "leaves `bias`", {"parameters": ("bias",)}),
    "wrong rate": (Trainer(rate=1.0), "unexplained", "step 1: the update to", {}),
    "hidden sum": (Trainer(weigh=doubled, shows_gradients=False), "gradient-factor", "is 2 times", {"factor": 2}),
    "hidden rate": (Trainer(rate=1.0, shows_gradients=False), "update-factor", "is 2 times", {"factor": 2}),
    "hidden, unclipped": (Trainer(Clip(**faults.NOT_SCALED), shows_gradients=False), "not-scaled", "not clipped", {}),
    "hidden, early": (Trainer(clips_early=True), "clipped-early", "averaged only afterwards", {}),
    "hidden, logs local": (Trainer(Clip(**faults.LOGS_LOCAL), shows_gradients=False), "local-logged", "reduced", {}),
}


@pytest.mark.parametrize(("trainer", "kind", "words", "fields"), ONE_FAULT.values(), ids=ONE_FAULT)
def test_one_fault_in_a_step_gets_exactly_one_cause(trainer, kind, words, fields):
    _, (cause,) = first_failure(trainer)
    assert cause.kind == kind
    assert words in sentence(cause)
    for name, value in fields.items():
        assert getattr(cause, name) == (pytest.approx(value, rel=1e-5) if name == "factor" else value)


def test_the_update_is_read_off_where_only_the_clipped_gradients_are_shown():
    class HidesInput(Trainer):
        def history(self, max_norm=MAX_NORM):
            steps = super().history(max_norm)
            return [step._replace(captures=[each._replace(before=None) for each in step.captures]) for step in steps]

    assert [cause.kind for cause in first_failure(HidesInput(rate=1.0))[1]] == ["update-factor"]


def test_an_overflow_is_blamed_on_the_reduction_only_where_that_is_narrow():
    _, (cause,) = first_failure(Trainer(weigh=overflowing), IN_FP16)
    assert (cause.kind, cause.parameters, cause.dtype) == ("reduction-overflow", ("bias",), "fp16")
    assert [cause.kind for cause in first_failure(Trainer(weigh=overflowing))[1]] == ["unexplained"]


def test_a_clip_that_fails_in_training_is_probed_on_planted_gradients():
    step, (cause,) = first_failure(Trainer(SUMS_COPIES), on_planted=planted(SUMS_COPIES))
    assert step.verdict.failed()[0] == "norm"
    assert (cause.kind, cause.axes, cause.bases) == ("over-counted", ("ddp",), (Basis.PLANTED,))
    assert sentence(cause).startswith("On planted gradients: `weight`")


def test_a_planted_failure_of_another_check_is_not_taken_for_the_cause():
    _, (cause,) = first_failure(Trainer(SUMS_COPIES), on_planted=planted(Clip(**faults.NOT_SCALED)))
    assert cause.kind == "unexplained"


def test_a_logging_fault_on_planted_gradients_does_not_hide_wrong_scaling_in_training():
    clip = Clip(**faults.SCALED_TWICE, **faults.LOGS_LOCAL)
    _, causes = first_failure(Trainer(clip), on_planted=planted(Clip(**faults.LOGS_LOCAL)))
    assert [cause.kind for cause in causes] == ["scaled-twice", "local-logged"]


def test_wrong_gradients_do_not_hide_a_wrong_clip():
    _, causes = first_failure(Trainer(Clip(**faults.SCALED_TWICE), doubled))
    assert [cause.kind for cause in causes] == ["gradient-factor", "scaled-twice"]
    _, causes = first_failure(Trainer(SUMS_COPIES, doubled), on_planted=planted(SUMS_COPIES))
    assert [cause.kind for cause in causes] == ["gradient-factor", "over-counted"]


def test_a_clip_that_makes_up_for_wrong_gradients_is_no_second_fault():
    halves = Clip(norm=lambda job, norms: norms / 2, scale=lambda job, name, rank, values, c: values * c / 2)
    step, causes = first_failure(Trainer(halves, doubled))
    assert {"synced", "norm"} <= set(step.verdict.failed())
    assert [cause.kind for cause in causes] == ["gradient-factor"]


@pytest.mark.parametrize(("expert", "axis"), [(False, "fsdp"), (True, "ep")])
def test_the_factor_of_experts_is_matched_with_their_own_axis(expert, axis):
    grid = (("fsdp", 2), ("ep", 2))
    params = [lay_out(grid, name, (4,), expert=expert, ep=shard(0)) for name in ("w", "v")]
    evidence = OffBy(False, matching_divisors(2.0001, axis_divisors(dict(grid)), 1e-3))
    cause = off_by(["w"], 2.0001, evidence, params)
    assert (cause.kind, cause.parameters, cause.factor, cause.axes) == ("gradient-factor", ("w",), 2, (axis,))


@pytest.mark.parametrize("first", [None, 0.0])
def test_the_norm_of_an_earlier_step_is_named(first):
    class OneStepLate(Trainer):
        def history(self, max_norm=MAX_NORM):
            steps = super().history(max_norm)
            nothing = [RankCapture(Reading(first, first, returned_none=first is None))] * len(steps[0].captures)
            late = [nothing, *(step.captures for step in steps)]
            return [step._replace(captures=captures) for step, captures in zip(steps, late, strict=False)]

    _, (cause,) = first_failure(OneStepLate(shows_gradients=False))
    assert cause.kind == "stale"
    assert sentence(cause).startswith("Step 2 returns the norm of step 1")
