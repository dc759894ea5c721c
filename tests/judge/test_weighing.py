"""The weights of microbatches and ranks, in made-up recordings. No rank is started."""

import json

import numpy as np
import pytest

from benchmarks.made_up_passes import MadeUpJob
from clipcheck import cli
from clipcheck.judge.joining.by_hand import read_calls
from clipcheck.judge.joining.model import JobModel
from clipcheck.judge.joining.steps import RecordedStep
from clipcheck.recording.reading import read_recording
from tests.conftest import read_lines
from tests.recorded_jobs import causes_of

SHAPES = [(3, 2), (8, 4), (16, 32), (100, 1)]
"""Microbatches and ranks. The third has too many cells to keep each, and the last too many microbatches."""


def judged(folder, job, *options):
    code = cli.main(["compare", str(job.write(folder / "job")), f"--report-dir={folder}", *options])
    return code, read_lines(folder)[-2]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("shape", SHAPES)
def test_even_weights_pass_however_alike_the_contributions_are(tmp_path, shape, dtype):
    for seed, shared in enumerate([0.0, 1.0, 30.0, 1000.0]):
        job = MadeUpJob(np.ones(shape), dtype=dtype, seed=seed, shared=shared)
        code, result = judged(tmp_path / str(seed), job)
        assert (code, "counted_once" in result["checks"]) == (0, True), result


@pytest.mark.parametrize(("shared", "is_said"), [(0.3, False), (30.0, True)])
def test_weights_that_rounding_hides_are_said_to_be_unchecked(tmp_path, shared, is_said):
    code, result = judged(tmp_path, MadeUpJob(np.ones((8, 4)), dtype="bf16", shared=shared))
    assert (code, "the weight of a single microbatch" in " ".join(result["notes"])) == (0, is_said)


@pytest.mark.parametrize("seed", range(10))
def test_any_weights_are_found(tmp_path, seed):
    generator = np.random.default_rng(seed)
    weights = generator.uniform(0.2, 3, (generator.integers(2, 9), generator.integers(1, 9)))
    recording = read_recording(MadeUpJob(weights, dtype="bf16", seed=seed).write(tmp_path))
    weighing = RecordedStep(JobModel(recording), 1).weighing
    found = weighing.main.cells * weighing.usual_factor * weights.shape[1]
    assert np.abs(found - weights).max() < 0.02 * weights.max() and not weighing.unexplained.any()


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("cells", "weight", "cause", "words"),
    [
        (np.s_[1], 0, "microbatches-dropped", "nothing of microbatch 2 of"),
        (np.s_[0], 0, "microbatches-dropped", "nothing of microbatch 1 of"),
        (np.s_[0], 2, "token-weighting", "count 2"),
    ],
)
def test_a_miscounted_microbatch_is_named(tmp_path, shape, dtype, cells, weight, cause, words):
    weights = np.ones(shape)
    weights[cells] = weight
    code, result = judged(tmp_path, MadeUpJob(weights, dtype=dtype, shared=0.3))
    assert (code, causes_of(result), words in result["diagnosis"]) == (1, [cause], True), result["diagnosis"]


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_a_rank_that_is_never_received_is_named(tmp_path, shape):
    weights = np.ones(shape)
    weights[:, 1] = 0
    code, result = judged(tmp_path, MadeUpJob(weights, dtype="bf16", shared=0.3))
    assert (code, "nothing from rank 1" in result["diagnosis"]) == (1, True), result


def test_one_step_cannot_tell_a_dropped_microbatch_from_a_warm_up(tmp_path):
    code, result = judged(tmp_path, MadeUpJob(np.array([[0.0, 0], [1, 1], [1, 1]]), steps=1))
    assert (code, "warm-up" in result["reason"]) == (5, True)


def test_a_mean_of_means_fails_unless_it_is_declared_or_weighed_afterwards(tmp_path):
    tokens = np.array([[10, 50], [30, 70]])
    job = MadeUpJob(np.ones((2, 2)), tokens=tokens)
    code, result = judged(tmp_path / "plain", job)
    assert (code, "from 0.571 to 4 times" in result["diagnosis"]) == (1, True), result
    assert judged(tmp_path / "declared", job, "--policy=mean-of-means")[0] == 0
    assert judged(tmp_path / "weighed", MadeUpJob(tokens / tokens.mean(), tokens=tokens))[0] == 0


def test_the_total_is_stated(tmp_path):
    code, result = judged(tmp_path, MadeUpJob(np.full((2, 4), 4.0)))
    assert (code, "The gradient is 4 times the mean over tokens" in " ".join(result["notes"])) == (0, True)


@pytest.mark.parametrize("change", [{"offset": -1}, {"offset": 10**12}, {"count": 10**9}])
def test_a_damaged_pass_is_bad_input(tmp_path, change):
    folder = MadeUpJob(np.ones((2, 2))).write(tmp_path / "job")
    (file,) = folder.glob("*/rank-0.jsonl")
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    next(line for line in lines if "backward" in line)["backward"] |= change
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert cli.main(["compare", str(folder), f"--report-dir={tmp_path}"]) == 4


NORM = 91234.567
NORMS = {2.0: NORM, 1.0: 30 * NORM, np.inf: NORM / 20}


@pytest.mark.parametrize(
    ("scalars", "used", "ranks", "read"),
    [
        ([(2.31, True), (NORM, False)], NORM, 2, (1.0, NORM)),
        ([(NORM**2, True)], NORM, 2, (1.0, None)),
        ([(NORM * 2**0.5, False)], NORM * 2**0.5, 2, (1.0, NORM * 2**0.5)),
        ([(NORM * 2, False)], NORM * 2, 4, (1.0, NORM * 2)),
        ([(NORM**2 * 4, True)], NORM * 2, 4, None),  # Python may have divided the squares by 4, and clipped to 0.5
        ([(NORM**2 * 4, True), (NORM, False)], NORM, 4, (1.0, NORM)),
        ([(NORM / 3.1, False)], NORM / 3.1, 2, None),  # it may be an L3 norm
    ],
)
def test_a_hand_written_clip_is_read_from_its_numbers(scalars, used, ranks, read):
    calls = read_calls([scalars] * ranks, [1 / used] * ranks, NORMS, 2.0**-24)
    assert (calls and (pytest.approx(calls[0].max_norm), calls[0].norm)) == read
