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
}
STATED = {
    "accumulation-summed": "3 times the mean",
    "pipeline-divides-twice": "0.3333 times the mean",
    "data-parallel-sum": "0.25 times the mean",
    "hidden-gradients-summed": "2 times the mean",
    "reentrant-checkpoint": "which got no gradient",
}
"""One run cannot tell these from a policy."""
NOT_GREEN = [
    "nan-sought-in-first-group",
    "nan-step-not-skipped",
    "skipped-step-not-cleared",
    "tokenless-rank-divides-by-zero",
    "hidden-zero-over-zero",
    "hidden-groups-clipped-apart",
    "clips-those-of-the-first-step",
]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("precision", ["", "--bf16"])
@pytest.mark.parametrize("arguments", RIGHT)
def test_a_right_job_passes(tmp_path, arguments, precision, seed):
    done = warm_jobs.check(tmp_path, warm_job("accumulating.py", 2, f"{arguments} {precision} --seed {seed}"))
    assert done.code == 0, done.output


def checked(folder, name):
    case_id = catalogue()[name].shown_by
    case, boost = registry.find(case_id), 1.0
    if case.scenario.near_overflow:
        boost = reference_run(Training.of(case, 1e-6, 0, Policies()))[0].boost
    return warm_jobs.check(folder, warm_job("catalogued.py", case.layout.ranks, f"fault:{name} {case_id} {boost}"))


@pytest.mark.parametrize("name", CAUGHT)
def test_a_wrong_trainer_is_caught(tmp_path, name):
    done = checked(tmp_path, name)
    assert (done.code, done.result.get("cause")) == (1, CAUGHT[name]), done.output


@pytest.mark.parametrize("name", STATED)
def test_what_may_be_a_policy_is_stated(tmp_path, name):
    done = checked(tmp_path, name)
    assert (done.code, STATED[name] in done.output) == (0, True), done.output


@pytest.mark.parametrize("name", NOT_GREEN)
def test_what_cannot_be_judged_does_not_pass(tmp_path, name):
    done = checked(tmp_path, name)
    assert done.code == 5, done.output
