"""Jobs that are judged from one run, on real ranks, with dropout on and other data on each rank."""

import re
import sys

import pytest

import clipcheck
from clipcheck import cli
from tests import warm_jobs
from tests.recorded_jobs import job
from tests.warm_jobs import warm_job


def accumulating(arguments, ranks=2):
    return warm_job("accumulating.py", ranks, arguments)


RIGHT = [
    ("fsdp reentrant tied --bf16", "each backward pass counts once in every gradient (3 a step"),
    ("by-hand weighs-ranks --bf16", "by their tokens, after the backward pass"),
    ("by-hand fused weight-decay warm-up", "taken for a warm-up"),
    ("ddp own-clip summed", "an L2 norm of 100, as measured"),
    ("by-hand reduces-in-step", "sums the ranks' gradients inside `step`"),
    ("ddp no-optimizer no-clip", "It has no clip"),
    ("ddp summed", "The gradient is 3 times the mean over tokens"),
    ("fsdp1 --bf16", "counts once"),
    ("fsdp1 orig-params checkpoint", "counts once"),
    ("ddp nan-batch skips", "taken for a warm-up or skipped batch"),
    ("fsdp clips-by-value --max-norm 0.01", "limits each element to 0.01"),
    ("ddp clips-by-value", "limits each element to 100"),
    ("ddp clips-groups", "It clips 2 groups of parameters apart"),
    ("fsdp --bf16", "summed in 16 bits"),
    ("ddp compile", "counts once"),
    ("ddp scaler overflows --steps 20", "Its GradScaler skipped steps 1"),
    ("ddp two-optimizers", "counts once"),
    ("by-hand gradient-penalty", "counts once"),
    ("ddp sam --microbatches 1", "counts once"),
    ("fsdp uneven-tokens", "every token or sample counts the same"),
    ("fsdp same-data", "The gradient is the mean"),
    ("ddp short-window-divided", "steps 1 to 6"),
    ("ddp --steps 2", "made to act in a probe"),
    ("ddp short-window-divided --steps 40", "Not checked: step 40"),
    ("fsdp own-clip --max-norm 0.1", "an L2 norm of 0.1, as measured"),
    ("by-hand own-clip-in-python", "an L2 norm of 100, as measured"),
    ("by-hand own-clip-unseen --max-norm 0.1", "an L2 norm of 0.1, as measured"),
]
WRONG = [
    ("fsdp1 drops-first --bf16", "microbatches-dropped", "nothing of microbatch 1 of 3"),
    ("fsdp never-zeroed --bf16", "stale", "not cleared"),
    ("ddp syncs-too-early", "never-summed ddp", "never get microbatch 3 of 3"),
    ("ddp clips-each-microbatch", "clipped-early", "before the last microbatch"),
    ("fsdp one-layer-not-divided --bf16", "gradient-factor dim0", "are 2 times what they should be"),
    ("ddp orthogonalises --max-norm 1", "not-the-gradient", "Muon"),
    ("ddp nan-batch skips keeps-skipped", "stale", "a skipped step's gradients are not cleared"),
    ("ddp own-clip miscounts", "over-counted ddp", "counted 2 times"),
    ("ddp scaler nan-batch skips keeps-skipped --steps 9", "stale", "gradients are not cleared"),
    ("ddp nan-batch skips keeps-skipped --steps 3000", "stale", "gradients are not cleared"),
    ("ddp bypasses-wrapper", "never-summed ddp", "never summed over"),
    ("by-hand summed-each-microbatch --bf16 --microbatches 12", "token-weighting", "multiplied by 2"),
    ("by-hand doubles-first", "token-weighting", "count 2, 1 and 1 times"),
    ("by-hand broadcasts", "never-summed", "nothing from rank 1"),
    ("by-hand fused drops-first", "microbatches-dropped", "microbatch 1 of 3"),
    ("ddp no-optimizer drops-first", "microbatches-dropped", "microbatch 1 of 3"),
    ("ddp mean-of-means", "token-weighting", "--policy mean-of-means"),
    ("ddp short-window", "gradient-factor", "Step 6 has 2 of the usual 3 microbatches"),
    ("fsdp own-clip miscounts", "never-reduced dim0", "its own shard"),
    ("ddp own-clip-in-python miscounts", "over-counted ddp", "counted 2 times"),
    ("fsdp clips-shards-in-step --lr 0.1", "never-reduced", "Inside the optimizer's step"),
]
pytestmark = pytest.mark.ranks


@pytest.mark.parametrize(("arguments", "words"), RIGHT)
def test_a_right_job_passes(tmp_path, arguments, words):
    done = warm_jobs.check(tmp_path, accumulating(arguments))
    assert (done.code, words in done.output) == (0, True), done.output


@pytest.mark.parametrize(("arguments", "cause", "words"), WRONG)
def test_a_wrong_job_fails_with_its_cause(tmp_path, arguments, cause, words):
    done = warm_jobs.check(tmp_path, accumulating(arguments))
    said = " ".join(f"{each['sentence']} {each['fix']}" for each in done.result.get("causes", ()))
    assert (done.code, done.causes, words in said) == (1, [cause], True), done.output


@pytest.mark.parametrize("arguments", ["ddp masks", "by-hand broadcasts-in-step"])
def test_what_one_run_cannot_tell_asks_for_a_reference(tmp_path, arguments):
    done = warm_jobs.check(tmp_path, accumulating(arguments))
    assert (done.code, "clipcheck parity" in done.result["unlock"]) == (5, True), done.output


def test_applying_nan_is_a_fault_only_of_a_job_that_is_declared_to_skip_it(tmp_path):
    assert warm_jobs.check(tmp_path, accumulating("ddp nan-batch")).code == 5
    done = warm_jobs.check(tmp_path, accumulating("ddp nan-batch"), "--policy=skip-nonfinite")
    assert (done.code, done.causes) == (1, ["nonfinite-step"]), done.output


def test_a_declared_short_window_passes(tmp_path):
    assert warm_jobs.check(tmp_path, accumulating("ddp short-window"), "--policy=short-window").code == 0


@pytest.mark.parametrize(
    ("arguments", "causes", "words"),
    [
        ("ddp loses-sync --steps 12", ["weights-differ"], "equal after step 8, and differ after step 12"),
        ("ddp loses-sync --steps 17", ["never-summed ddp"], "steps 1, 2, 3, 4, 8 and 1 more"),
        ("ddp short-window --steps 11", ["gradient-factor"], "Step 11 has 2"),
        ("fsdp --steps 11", [], "steps 1, 2, 3, 4 and 8"),
    ],
)
def test_record_finds_late_faults(tmp_path, arguments, causes, words):
    done = warm_jobs.clipcheck(tmp_path, "record", "--", *accumulating(f"{arguments} --max-norm 0.1"))
    assert (done.code, done.causes, words in done.output) == (len(causes), causes, True), done.output


@pytest.mark.parametrize(
    ("reference", "own", "options", "causes", "words"),
    [
        ("by-hand reduces-in-step", "by-hand sums-in-step", [], ["update-factor"], "2 times its length"),
        ("ddp sgd", "ddp sgd --lr 0.02", [], [], "Its learning rate is 0.02, and that of one is 0.01"),
        ("ddp", "fsdp --bf16", [], [], "the weights move as those of one do"),
        ("ddp", "ddp sgd", [], [], "Not compared: the update"),
        ("ddp no-optimizer", "ddp no-optimizer", [], [], "Not compared: accumulation"),
        ("by-hand reduces-in-step", "by-hand reduces-in-step", [], [], "inside `step`"),
        ("by-hand reduces-in-step", "by-hand broadcasts-in-step", [], ["update-factor"], "points elsewhere"),
        ("ddp", "ddp steps-on-zeros", [], ["step-count"], "count of steps is 2, and the reference's is 1"),
        ("ddp", "ddp drops-first", [], ["microbatches-dropped"], "microbatch 1 of 3"),
        ("ddp", "ddp summed", ["--no-align"], ["gradient-factor"], "3 times the mean over its tokens"),
        ("ddp --steps 2", "ddp --steps 2 --max-norm 50", [], ["threshold"], "L2 norm to 50"),
    ],
)
def test_parity_compares_totals_thresholds_and_updates(tmp_path, reference, own, options, causes, words):
    done = warm_jobs.parity(tmp_path, accumulating(reference, 1), accumulating(own), *options)
    assert (done.code, done.causes, words in done.output) == (len(causes), causes, True), done.output


@pytest.mark.parametrize(
    ("ranks", "arguments", "causes"),
    [
        (2, "--tp 2 --tied --checkpoint --precision autocast", []),
        (2, "--ep-plain 2 --bug experts-not-divided", ["gradient-factor dp"]),
        (4, "--fsdp 2 --tp 2 --dropout 0.1 --accumulate 2", []),
        (4, "--pp 2 --fsdp 2 --accumulate 2 --schedule 1f1b", []),
        (4, "--ep-plain 2 --ddp 2 --accumulate 2", []),
        (2, "--plain-tp 2 --accumulate 2", []),
        (2, "--tp 2 --precision mixed --bug replicas-counted --max-norm 10", ["over-counted tp"]),
        (2, "--tp 2 --clip by-hand --bug replicas-counted --max-norm 10", ["over-counted tp"]),
    ],
)
def test_a_split_model_is_judged_and_told_to_compare_its_graph(tmp_path, ranks, arguments, causes):
    done = warm_jobs.check(tmp_path, warm_job("plain.py", ranks, arguments))
    assert (done.code, done.causes) == (len(causes), causes), done.output
    assert causes or "clipcheck parity --run" in done.output


@pytest.mark.parametrize("arguments", ["fsdp own-clip --bf16", "by-hand no-optimizer", "by-hand reduces-in-step"])
def test_record_changes_no_bit(tmp_path, arguments):
    words = accumulating(f"{arguments} --max-norm 0.1 --steps 9")
    _, alone = warm_jobs.run(tmp_path, words)
    assert warm_jobs.clipcheck(tmp_path / "run", "record", "--", *words).result["steps"]
    (recorded,) = (path.read_text() for path in tmp_path.glob("run/*/output.txt"))
    endings = re.findall(r"rank \d ends with [\d.e+-]+", alone)
    assert len(endings) == 2 and all(ending in recorded for ending in endings), recorded


def test_the_python_function_runs_a_real_command_and_the_probe_never_reaches_the_script(tmp_path):
    script = job("small.py", 0, "--max-norm 100")[1:]
    result = clipcheck.check(["sh", "-c", f'"$0" "$@" > {tmp_path}/log', sys.executable, *script], report_dir=tmp_path)
    assert result.ok and "made to act in a probe" in result.output, result
    assert [line.split()[1] for line in (tmp_path / "log").read_text().splitlines()] == ["1", "2", "3"]


def test_a_job_that_fails_only_in_the_probe_has_not_failed(recorder, tmp_path):
    done = recorder.clipcheck("check", "--report-dir", tmp_path, "--", *job("small.py", 0, "--crash-at 4"))
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give the job's command"),
        (["--", "no-such-command"], "there is no command"),
        (["--policy=x"], "invalid choice"),
    ],
)
def test_bad_input_is_refused(capsys, tmp_path, words, message):
    assert cli.main(["check", f"--report-dir={tmp_path}", *words]) == 4
    assert message in capsys.readouterr().err
