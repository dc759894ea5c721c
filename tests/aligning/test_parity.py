"""The plain `clipcheck parity` command, on jobs that do nothing to be comparable."""

import shlex
import signal
import subprocess
import sys

import pytest

from tests.conftest import eventually, read_lines
from tests.recorded_jobs import job, planted


def on_gpus(recorder, common="", own="", ranks=2, *options, **variables):
    jobs = job("cuda_only.py", 0, common), job("cuda_only.py", ranks, f"{common} {own}")
    return recorder.parity(*jobs, *(options or ["--device=sim"]), **variables)


def test_a_job_for_cuda_alone_gets_a_verdict_and_harms_nothing(recorder, tmp_path):
    checkpoints, temporary = tmp_path / "checkpoints", tmp_path / "tmp"
    for folder in (checkpoints, temporary):
        folder.mkdir()
    (checkpoints / "last.pt").write_text("mine")
    done = on_gpus(recorder, f"--save {checkpoints} --steps 3", "", 2, "--align", TMPDIR=str(temporary))
    assert (done.returncode, done.result["dtype"]) == (0, "bf16"), done.output
    for words in ("Every job gets simulated GPUs", "steps 1 to 3 with one", "weights and batches", "dropout was"):
        assert words in done.output
    for view in (done.stdout, (done.report / "report.md").read_text(), (done.report / "report.html").read_text()):
        assert "no gpu was used" in view.lower()
    assert {path.name: path.read_text() for path in checkpoints.iterdir()} == {"last.pt": "mine"}
    assert not list(temporary.glob("clipcheck*"))
    assert {path.suffix for path in done.report.rglob("*") if path.is_file()} == {
        "",
        ".json",
        ".jsonl",
        ".bin",
        ".done",
        ".parked",
        ".probing",
        ".md",
        ".html",
    }

    recordings = done.report / "recordings"
    code, again = recorder.compare(recordings / "one", recordings / "job")
    assert (code, again["params"]) == (0, done.result["params"])


FOR_CUDA = [
    ("", "--bug negated-later", 1, ["gradient-factor ddp", "gradient-factor"], "`mlp.0.weight` are -1 times"),
    ("--loader --uneven", "--bug per-rank-mean", 1, ["token-weighting"], "through its DataLoader"),
    ("--loader --uneven", "", 0, [], "2 times as many samples"),
    ("", "--bug no-sync", 1, ["never-summed ddp"], "never summed"),
    ("", "--bug divided-twice", 1, ["gradient-factor ddp"], "1/2 times"),
    ("--uneven --dtype float32", "--batch 2", 5, [], "such as a count of tokens"),
    ("--uneven", "", 5, [], "such as a count of tokens"),
    ("--reduction sum", "", 0, [], "Its loss grows with their number"),
    ("--reduction sum", "--bug divided-twice", 1, ["gradient-factor ddp"], "1/2 times"),
    ("--dtype float16", "--accumulate 2", 0, [], "derived from fp16"),
    ("--least-gpus 4", "", 0, [], "may want more GPUs"),
    ("--least-gpus 40", "", 5, [], "This needs 40 GPUs."),
    ("", "--bug uninitialised", 5, [], "`head.bias` were never initialised"),
    ("--kernel flash_attn", "", 5, [], "kernel `flash_attn.flash_attn_func` cannot run"),
    ("--kernel triton", "", 5, [], "kernel `add_one` cannot run"),
]


@pytest.mark.parametrize(("common", "own", "code", "causes", "words"), FOR_CUDA)
def test_on_simulated_gpus(warm_recorder, common, own, code, causes, words):
    done = on_gpus(warm_recorder, common, own)
    assert (done.returncode, done.causes, words in done.output) == (code, causes, True), done.output


@pytest.mark.slow
def test_spawned_ranks_get_simulated_gpus(recorder, tmp_path):
    done = on_gpus(recorder, "", f"--spawn {tmp_path / 'rendezvous'}", 0)
    assert (done.returncode, done.result["mesh"]) == (0, [["ddp", 2]]), done.output


@pytest.mark.slow
def test_record_takes_simulated_gpus_and_keeps_no_checkpoint_of_a_job_that_it_stops(recorder, tmp_path):
    words = job("cuda_only.py", 2, f"--save {tmp_path}")
    run, result, _ = read_lines(recorder.record(words, "--device=sim"))
    assert not (tmp_path / "last.pt").exists()
    assert (run["device"], run["backend"], result["status"]) == ("sim", "nccl", "pass")


OTHER_SEEDS = [
    ("--dropout 0.1", 2, "--plain-tp 2", []),
    ("--dropout 0.1", 2, "--plain-tp 2 --bug dropout-differs", ["dropout-differs"]),
    ("", 2, "--plain-tp 2 --bug unseeded-norm", ["weights-differ"]),
    ("", 2, "--ddp 2 --bug unseeded-norm", ["weights-differ"]),
    ("", 4, "--plain-tp 2 --ddp 2", []),
    ("", 2, "--ddp 2 --accumulate 2 --closure --compile --dropout 0.1", []),
    ("", 2, "--fsdp1 2", []),
    ("", 2, "--fsdp 2 --two-optimizers --checkpoint --meta-init", []),
    ("", 4, "--pp 2 --fsdp 2 --accumulate 2", []),
    ("--precision master", 2, "--fsdp 2", []),
    ("--precision scaler --loss-scale 1e6 --steps 20", 2, "--ddp 2", []),
    ("--moe", 2, "--ep-plain 2", []),
    ("--uneven-tokens", 2, "--ddp 2 --bug token-mean", ["token-weighting"]),
]


@pytest.mark.parametrize(("common", "ranks", "own", "causes"), OTHER_SEEDS)
def test_a_job_with_other_weights_and_data(warm_recorder, common, ranks, own, causes):
    done = warm_recorder.parity(job("plain.py", 0, common), job("plain.py", ranks, f"{common} {own} --seed 1"))
    assert (done.returncode, done.causes) == (int(bool(causes)), causes), done.output
    assert "simulated" not in done.output


@pytest.mark.slow
def test_shards_that_are_never_summed_are_named(recorder):
    done = recorder.parity(job("plain.py"), planted("shards-not-summed", job("plain.py", 2, "--fsdp 2")))
    assert (done.returncode, done.causes) == (1, ["never-summed dp"]), done.output


def test_shards_that_differ_for_another_reason_are_not_called_unsummed(warm_recorder):
    done = warm_recorder.parity(job("plain.py", 0, "--moe"), job("plain.py", 2, "--moe --fsdp 2 --bug aux-loss"))
    assert ("samples reach its shards" in done.stderr, "never summed" in done.stdout) == (True, False), done.output


def test_a_sharded_reference_follows_too(warm_recorder):
    done = warm_recorder.parity(job("plain.py", 2, "--fsdp 2"), job("plain.py", 4, "--fsdp 2 --tp 2 --seed 1"))
    assert (done.returncode, "steps 1 to 3 with one" in done.output) == (0, True), done.output


def test_jobs_that_agree_are_compared_as_they_ran(warm_recorder):
    done = warm_recorder.parity(job("small.py"), job("small.py"), "--bitwise")
    assert (done.returncode, done.stderr.count("recording "), "as they ran" in done.stdout) == (0, 2, True), done.output


@pytest.mark.parametrize(("factor", "causes"), [(1, []), (0.5, ["gradient-factor"])])
def test_a_clip_by_value_hides_no_factor(warm_recorder, factor, causes):
    by_value = "--clip by-value"
    done = warm_recorder.parity(job("small.py", 0, by_value), job("small.py", 0, f"{by_value} --loss-factor {factor}"))
    assert (done.returncode, done.causes) == (len(causes), causes), done.output


IDLE = "--max-norm 100"
PROBED = [
    (IDLE, "", 0, [], "made to act in a probe"),
    (f"{IDLE} --clip by-hand", "--norm-factor 1.5", 1, ["threshold"], "made to act in a probe"),
    ("--clip none", "", 0, [], "It has no clip"),
    (f"{IDLE} --clip by-hand", "", 0, [], "made to act in a probe"),
    (IDLE, "--clip none", 1, ["not-scaled"], ""),
    (IDLE, "--max-norm 200", 1, ["threshold"], ""),
    (f"{IDLE} --clip late", "", 5, [], "only after the optimizer's step"),
    ("--zero-head --steps 20", "", 0, [], "steps 1 to 12 with one"),
]


@pytest.mark.parametrize(("common", "own", "code", "causes", "words"), PROBED)
def test_what_three_steps_do_not_show_is_tried_further(warm_recorder, common, own, code, causes, words):
    done = warm_recorder.parity(job("small.py", 0, common), job("small.py", 0, f"{common} {own}"))
    assert (done.returncode, done.causes, words in done.output) == (code, causes, True), done.output


def test_no_align_runs_the_jobs_as_typed(warm_recorder):
    done = warm_recorder.parity(job("small.py"), job("small.py", 0, "--unseeded"), "--no-align")
    assert (done.returncode, "starts from other weights" in done.stdout) == (5, True), done.output


@pytest.mark.slow
def test_processes_that_each_train_alone_are_not_green(recorder):
    """That holds even if one has made all its steps before the other starts."""
    *torchrun, script = job("small.py", 2)
    one_starts_late = ["--no-python", "sh", "-c", 'sleep $((LOCAL_RANK * 10)); exec "$0" "$1"', sys.executable, script]
    done = recorder.parity(job("small.py"), [*torchrun, *one_starts_late])
    assert (done.returncode, "each train as one device would" in done.stdout) == (5, True), done.output


def test_a_model_that_does_not_fit_on_the_disk_is_refused(recorder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import shutil\nusage = shutil.disk_usage\nshutil.disk_usage = lambda path: usage(path)._replace(free=100)\n"
    )
    reference = ["env", f"PYTHONPATH={tmp_path}", *job("small.py")]
    done = recorder.parity(reference, ["touch", str(tmp_path / "ran")])
    assert (done.returncode, "Set TMPDIR" in done.stderr, (tmp_path / "ran").exists()) == (4, True, False), done.output


def test_a_simulator_that_does_not_load_is_an_error(recorder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['clipcheck.sim.device'] = None\n")
    words = ["env", f"PYTHONPATH={tmp_path}", *job("small.py")]
    done = recorder.clipcheck("record", "--out", tmp_path / "run", "--device=sim", "--", *words)
    assert (done.returncode, "simulated GPUs cannot work in" in done.stderr, "step 1" in done.stdout) == (
        4,
        True,
        False,
    )


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_kept_weights_are_private_and_go_however_parity_ends(recorder, tmp_path, ending):
    command = shlex.join(job("small.py", 0, f"--hang-at 2 --pids {tmp_path / 'pids'}"))
    words = recorder.words("parity", f"--run=a={command}", f"--run=b={command}", "--report-dir", tmp_path / "report")
    process = subprocess.Popen(words, env=recorder.environment | {"TMPDIR": str(tmp_path)})
    try:
        assert eventually(lambda: list(tmp_path.glob("clipcheck-*/**/pids")), 120)
        (private,) = tmp_path.glob("clipcheck-*")
        assert private.stat().st_mode & 0o777 == 0o700 and any(path.is_file() for path in private.rglob("*"))
        process.send_signal(ending)
        process.wait(60)
    finally:
        process.kill()
    assert eventually(lambda: not private.exists(), 60)
