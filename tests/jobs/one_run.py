"""`clipcheck check` on right jobs under 20 seeds, and on the catalogue's wrong trainers. `make one-run` runs this."""

import pytest

from clipcheck.core.policies import Policies
from clipcheck.faults import catalogue
from clipcheck.fixtures import registry
from clipcheck.fixtures.trained.job import Training
from clipcheck.fixtures.trained.single import reference_run
from tests import warm_jobs
from tests.warm_jobs import warm_job

RIGHT = [
    "ddp uneven-tokens",
    "fsdp tied",
    "fsdp own-clip",
    "by-hand weighs-ranks",
    "ddp two-optimizers",
    "by-hand gradient-penalty",
    "fsdp weight-decay",
    "ddp warm-up",
]

CAUGHT = {
    "accumulation-dropped": "microbatches-dropped",
    "offload-drops-microbatches": "microbatches-dropped",
    "gradients-not-cleared": "stale",
    "unused-keeps-its-gradient": "stale",
    "layernorm-not-summed": "never-summed",
    "router-not-summed": "never-summed",
    "tied-not-summed": "never-summed",
    "last-microbatch-not-synced": "never-summed",
    "experts-reduced-as-dense": "shards-mixed",
    "expert-factor-missing": "gradient-factor",
    "expert-divide-after": "reduction-overflow",
    "loss-per-shard": "token-weighting",
    "mean-of-microbatch-means": "token-weighting",
    "short-window-divided-in-full": "gradient-factor",
    "loss-never-scaled": "gradient-factor",
    "unscales-by-the-new-scale": "gradient-factor",
    "clip-before-unscale": "clipped-before-unscale",
    "clip-before-sync": "clipped-early",
    "clip-after-update": "not-scaled",
    "hidden-shard-norm": "never-reduced",
    "hidden-shard-norm-right-log": "never-reduced",
    "hidden-norm-over-counted": "over-counted",
    "hidden-norm-one-step-late": "stale",
    "hidden-zero-over-zero": "nonfinite-scaling",
    "tokenless-rank-divides-by-zero": "nonfinite-scaling",
    "nan-sought-in-first-group": "nonfinite-step",
    "nan-step-not-skipped": "nonfinite-step",
    "skipped-step-not-cleared": "stale",
    "skipped-step-counted": "step-count",
    "overflow-not-shared": "overflow-disagreement",
    "nan-skip-not-shared": "overflow-disagreement",
    "clips-those-of-the-first-step": "left-out",
}
STATED = {
    "accumulation-summed": "3 times the mean",
    "pipeline-divides-twice": "0.3333 times the mean",
    "data-parallel-sum": "0.25 times the mean",
    "hidden-gradients-summed": "2 times the mean",
    "reentrant-checkpoint": "which got no gradient",
    "head-frozen": "It does not train `head",
    "hidden-groups-clipped-apart": "It clips 2 groups of parameters apart",
    "offload-always-l2": "an L2 norm of 0.01",
    "scale-never-backs-off": "Its loss scale stays at",
    "accumulates-in-bf16": "summed in 16 bits",
    "offload-accumulates-in-bf16": "summed in 16 bits",
    "reduces-in-bf16": "summed in 16 bits",
}
"""One run cannot tell these from a policy."""
NO_TRACE = [
    "trainer-logs-local-norm",
    "hidden-norm-multiplied",
    "step-norm-in-bf16",
    "frozen-parameters-trained",
    "zero-step-skipped",
]
"""These differ from a right job only in a log, or in what they were asked to do."""


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("precision", ["", "--bf16"])
@pytest.mark.parametrize("arguments", RIGHT)
def test_a_right_job_passes(tmp_path, arguments, precision, seed):
    done = warm_jobs.check(tmp_path, warm_job("accumulating.py", 2, f"{arguments} {precision} --seed {seed}"))
    assert done.code == 0, done.output


def checked(folder, name, implementation=None):
    case_id = catalogue()[name].shown_by
    if "/sharp+" in case_id:  # its two tiny parameters are too few numbers for a sketch
        case_id = "trained/fsdp2/L2/bf16/mlp.clips-odd+3-microbatches" + "+cpu-offload" * ("offload" in name)
    case, boost = registry.find(case_id), 1.0
    if case.scenario.near_overflow:
        boost = reference_run(Training.of(case, 1e-6, 0, Policies()))[0].boost
    job = warm_job("catalogued.py", case.layout.ranks, f"{implementation or f'fault:{name}'} {case_id} {boost}")
    return warm_jobs.check(folder, job, "--policy=skip-nonfinite")  # as these trainers declare


@pytest.mark.parametrize("name", CAUGHT)
def test_a_wrong_trainer_is_caught(tmp_path, name):
    done = checked(tmp_path, name)
    assert (done.code, done.result.get("cause")) == (1, CAUGHT[name]), done.output


@pytest.mark.parametrize("name", STATED)
def test_what_may_be_a_policy_is_stated(tmp_path, name):
    done = checked(tmp_path, name)
    assert (done.code, STATED[name] in done.output) == (0, True), done.output


@pytest.mark.parametrize("name", [*CAUGHT, *STATED])
def test_the_right_trainer_passes_the_same_case(tmp_path, name):
    done = checked(tmp_path, name, "control")
    codes = (0, 5) if name == "expert-divide-after" else (0,)  # gradients at the limit of fp16 may overflow in a probe
    assert done.code in codes and STATED.get(name, "FAIL") not in done.output, done.output


def test_a_job_that_raises_has_failed(tmp_path):
    assert checked(tmp_path, "zero-norm-raises").code == 2


def test_every_wrong_trainer_is_listed():
    trainers = {name for name, fault in catalogue().items() if fault.shown_by.startswith("trained/")}
    assert trainers == {*CAUGHT, *STATED, *NO_TRACE, "zero-norm-raises"}
