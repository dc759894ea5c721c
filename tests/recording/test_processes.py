"""`record` and `parity` never harm a job, and leave no process of one that went wrong."""

import shlex
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest

import clipcheck
from clipcheck.recording.reading import read_recording
from tests.conftest import ROOT, eventually, living, read_lines
from tests.recorded_jobs import job


def small(arguments=""):
    return job("small.py", 0, arguments)


def test_the_job_computes_the_same_bits_and_runs_to_its_end(recorder, tmp_path):
    command = job("plain.py", 2, "--fsdp 2 --dropout 0.1 --clip by-hand --steps 6")
    alone = subprocess.run(command, env=recorder.environment, capture_output=True, text=True, check=True)
    recorded = recorder.clipcheck("record", "--out", tmp_path, "--every=5", "--", *command)
    assert (recorded.returncode, "clip could not be read" in recorded.stdout) == (5, True), recorded.stdout
    lines = [
        sorted(line for line in each.stdout.splitlines() if line.startswith("rank ")) for each in (alone, recorded)
    ]
    assert (lines[1], len(lines[0])) == (lines[0], 14)
    assert read_recording(tmp_path).steps == [1, 2, 3, 4, 5]


def test_steps_stops_the_job_inside_the_last(recorder, tmp_path):
    done = recorder.clipcheck("record", "--out", tmp_path, "--steps=2", "--", *small("--steps 1000 --warm-up"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split()[1] for line in done.stdout.splitlines() if line.startswith("step ")] == ["1"]
    _, result, _ = read_lines(tmp_path)
    assert f"step 1 norm {result['norms'][0]}" in done.stdout
    assert sorted(path.name for path in tmp_path.iterdir())[1:] == ["report.html", "report.md", "results.jsonl"]


@pytest.mark.parametrize(
    ("steps", "ranks", "arguments", "checkpoint"),
    [
        (3, 2, "--save-at 3", "mine"),
        (1, 0, "--save-at 1 --optimizers 2", "mine"),
        (3, 0, "--save-at 2 --in-background", "step 2"),
    ],
)
def test_a_save_finishes_or_never_starts_and_no_handler_runs(recorder, tmp_path, steps, ranks, arguments, checkpoint):
    (tmp_path / "last.pt").write_text("mine")
    command = job("saves.py", ranks, arguments)
    done = recorder.clipcheck("record", "--out=run", f"--steps={steps}", "--", *command, cwd=tmp_path)
    assert (done.returncode, (tmp_path / "last.pt").read_text()) == (0, checkpoint), done.stdout + done.stderr
    assert (tmp_path / "loss-0.csv").read_text().split() == [str(step) for step in range(1, steps)]
    assert len(read_lines(tmp_path / "run")[1]["params"]) == 2


@pytest.mark.slow
def test_a_job_with_no_optimizer_is_stopped_in_its_next_step_and_so_after_its_save(recorder, tmp_path):
    command = job("saves.py", 0, "--save-at 3 --optimizers 0")
    done = recorder.clipcheck("record", "--out=run", "--steps=3", "--", *command, cwd=tmp_path)
    assert (done.returncode, (tmp_path / "last.pt").read_text()) == (0, "step 3"), done.stdout + done.stderr


ONLY_BACKWARD = """
import pathlib, torch
weight = torch.ones(4, requires_grad=True)
for _ in range(100000):
    weight.square().sum().backward()
pathlib.Path("last.pt").touch()
"""


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([sys.executable, "-c", ONLY_BACKWARD], "has no torch.optim.Optimizer"),
        (["env", "-u", "PYTHONPATH", *job("saves.py")], "loaded torch without the recorder"),
    ],
    ids=["no optimizer", "not reached"],
)
def test_a_job_whose_steps_cannot_be_seen_is_stopped_early(recorder, tmp_path, command, words):
    done = recorder.clipcheck("record", "--out=run", "--steps=3", "--", *command, cwd=tmp_path)
    assert (done.returncode, words in done.stdout, (tmp_path / "last.pt").exists()) == (5, True, False), done.stdout


def test_a_clip_that_the_job_does_not_define_is_bad_input(recorder, tmp_path):
    done = recorder.clipcheck("record", "--out", tmp_path, "--clip=small:norm_off", "--", *small())
    assert (done.returncode, "that defines norm_off" in done.stderr, "step 4 norm" in done.stdout) == (4, True, True)


def test_a_crash_gives_the_end_of_the_output_and_a_recording_that_opens(recorder, tmp_path):
    done = recorder.clipcheck("record", "--out", tmp_path, "--", *small("--crash-at 2"))
    assert done.returncode == 2
    assert "out of cheese" in done.stderr.partition("The job failed with exit code 1.")[2]
    assert read_recording(tmp_path).steps == [1]
    assert not any(b"cheese" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_record_that_is_ended(recorder, tmp_path, ending):
    pids = tmp_path / "pids"
    process = subprocess.Popen(
        recorder.words("record", "--out", tmp_path / "run", "--", *small(f"--hang-at 2 --pids {pids}")),
        env=recorder.environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        assert eventually(pids.exists, 120)
        processes = psutil.Process(process.pid).children(recursive=True)
        assert {int(pid) for pid in pids.read_text().split()} < {each.pid for each in processes}
        process.send_signal(ending)
        assert process.wait(60) == (-ending if ending == signal.SIGKILL else 2)
    finally:
        process.kill()
    assert eventually(lambda: not living(processes), 60)
    assert read_recording(tmp_path / "run").steps == [1]
    assert recorder.clipcheck("compare", tmp_path / "run", "--report-dir", tmp_path / "run").returncode == 5


def test_a_timeout_first_asks_the_job_to_end(recorder, tmp_path):
    command = ["sh", "-c", f"trap 'touch {tmp_path}/asked; exit' TERM; while :; do sleep 0.1; done"]
    done = recorder.clipcheck("record", "--out", tmp_path, "--timeout=1", "--", *command)
    assert (done.returncode, "ran past --timeout" in done.stderr, (tmp_path / "asked").exists()) == (2, True, True)


def test_a_job_with_no_step_is_not_green(recorder, tmp_path):
    done = recorder.clipcheck("record", "--out", tmp_path, "--", sys.executable, "-c", "print('hello')")
    assert (done.returncode, "hello" in done.stdout, "No optimizer step was seen." in done.stdout) == (5, True, True)


def test_the_job_keeps_its_own_pythonpath_and_needs_none_of_our_dependencies(recorder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('my own')")
    for name in ("msgspec", "pytest"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not installed')")
    line = f"PYTHONPATH={tmp_path} {shlex.join(small())}"
    done = recorder.clipcheck("record", "--out", tmp_path / "run", "--", "sh", "-c", line)
    assert (done.returncode, "my own" in done.stdout) == (0, True)


def test_a_recorder_that_cannot_write_leaves_the_job_alone(recorder, tmp_path):
    line = f"trap '' XFSZ; ulimit -f 4; {shlex.join(small())}"
    done = recorder.clipcheck("record", "--out", tmp_path, "--", "sh", "-c", line, PYTHONDONTWRITEBYTECODE="1")
    assert (done.returncode, "step 4 norm" in done.stdout, "The recorder gave up" in done.stdout) == (5, True, True)


@pytest.mark.slow
def test_nodes_write_to_folders_that_are_joined_later(recorder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    _, *script = job("plain.py", 0, "--fsdp 2")
    nodes = [
        subprocess.Popen(
            recorder.words(
                "record",
                "--out",
                tmp_path / str(node),
                "--steps=2",
                "--",
                sys.executable,
                *launcher,
                f"--node-rank={node}",
                *script,
            ),
            env=recorder.environment,
        )
        for node in range(2)
    ]
    assert [node.wait(300) for node in nodes] == [5, 5]
    assert "no step of rank 1 of 2" in read_lines(tmp_path / "0")[1]["reason"]
    (launch,) = (tmp_path / "1").glob("launch-*")
    shutil.copytree(launch, tmp_path / "0" / launch.name)
    assert recorder.compare(recorder.record(job("plain.py")), tmp_path / "0")[0] == 0


@pytest.mark.slow
def test_parity_can_start_from_the_first_job_and_measure_the_bound(recorder, tmp_path):
    runs = {"one": small("--unseeded"), "two": small("--unseeded --accumulate 2")}
    result = clipcheck.parity(runs, start_from="one", measure=True, report_dir=tmp_path)
    assert result, result
    assert (result.findings, [each.id for each in result.results]) == ((), ["recorded/one", "recorded/two"])
    assert "was measured to move a gradient by" in result.results[1].notes[0]


def test_parity_stops_when_the_reference_fails(recorder, tmp_path):
    done = recorder.clipcheck(
        "parity", "--run=one=echo oh; exit 3", f"--run=two=touch {tmp_path}/ran", "--report-dir", tmp_path
    )
    assert (done.returncode, (tmp_path / "ran").exists()) == (2, False)
    assert done.stderr.endswith("one failed with exit code 3. The end of its output:\noh\n\n")


def test_the_manuals_example_prints_what_it_shows(recorder):
    script = ROOT / "examples/train.py"
    result = clipcheck.parity({"one": job(script), "tp2": job(script, 4, "--fsdp 2 --tp 2 --forget-norm")})
    (finding,) = result.findings
    assert (result.ok, result.exit_code, finding.cause) == (False, 1, "never-summed")
    manual = " ".join((ROOT / "docs/check.md").read_text().split())
    assert finding.diagnosis in manual and f"Fix: {finding.fix}" in manual


def halves_the_norm(parameters, max_norm, norm_type):
    import torch

    return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type) / 2


@pytest.mark.ranks
def test_run_works_inside_a_test_suite(tmp_path):
    options = {"case": "planted/ddp2/L2/fp32/basic", "report_dir": tmp_path}
    assert clipcheck.run("control", **options).ok
    result = clipcheck.run(halves_the_norm, **options)
    assert (result.exit_code, result.findings[0].cases) == (1, (options["case"],))
    with pytest.raises(ValueError, match="--norm"):
        clipcheck.run("control", norm=0.5, report_dir=tmp_path)
    with pytest.raises(ValueError, match="top level"):
        clipcheck.run(lambda: None)
