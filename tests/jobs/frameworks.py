"""`check` and `parity` on each job of framework_table.py. `make jobs` runs this, and `matrix.recorded` tabulates it."""

import contextlib
import json
import os
import re
import secrets
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.jobs.framework_table import JOBS, JOBS_FOLDER
from tests.recorded_jobs import job as words_of
from tests.recorded_jobs import planted, python_of

OUTCOMES = ROOT / "clipcheck-report/jobs"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
RAY_ON_LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
NEED_ASSETS = ("TRL", "torchtitan", "VeOmni", "AutoModel")


@contextlib.contextmanager
def ray_cluster(python):
    """Yield the variables that lead to a cluster which knows nothing of the recorder."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--head", "--block", "--node-ip-address=127.0.0.1", f"--port={port}", "--num-cpus=4"]
    options += ["--include-dashboard=false", "--disable-usage-stats", "--object-store-memory=100000000"]
    command = [python, "-m", "ray.scripts.scripts", "start", *options]
    variables = RAY_ON_LOOPBACK | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    head = subprocess.Popen(command, env=os.environ | variables, start_new_session=True)
    try:
        while head.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
            time.sleep(0.2)
        yield variables | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(head.pid, signal.SIGTERM)
        head.wait()


@pytest.fixture
def run(recorder, tmp_path, job):
    """Return a function that runs a command on the job, with a fault or without, and keeps what came of it."""
    python = python_of(job.environment)
    variables = OFFLINE | {
        "HF_HOME": str(tmp_path / "cache"),
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
    }
    if job.framework in NEED_ASSETS:
        weights = ["--with-weights"] * (job.framework != "torchtitan")
        subprocess.run([python, JOBS_FOLDER / "make_assets.py", tmp_path, *weights], check=True)

    def run(command, fault=""):
        bug, arguments = (fault.removeprefix("planted:"), "") if fault.startswith("planted:") else ("", fault)
        own = planted(bug, words_of(job.script, job.ranks, f"{job.common} {job.own} {arguments}", python))
        reference = words_of(job.script, job.reference_ranks, f"{job.common} {job.reference}", python)
        options = ["--device=sim"] * (job.device == "sim")
        if command == "check":
            done = recorder.check_alone(own, *options, cwd=tmp_path, **variables)
        else:
            done = recorder.parity(reference, own, *options, cwd=tmp_path, **variables)
        keep_outcome(job, "fault" if fault else command, done)
        assert not list(tmp_path.glob("out/*")), "a trial must write no checkpoint"
        return done

    with ray_cluster(python) if job.framework == "Ray" else contextlib.nullcontext({}) as of_cluster:
        variables |= of_cluster
        yield run


def keep_outcome(job, column, done):
    run = json.loads((done.report / "results.jsonl").read_text().partition("\n")[0]) if done.result else {}
    outcome = {"place": JOBS.index(job), "framework": job.framework, "release": job.release, "feature": job.feature}
    outcome |= {"column": column, "code": done.returncode, "causes": done.causes, "device": run.get("device", "")}
    outcome["torch"] = run.get("versions", {}).get("torch", "").partition("+")[0]
    OUTCOMES.mkdir(parents=True, exist_ok=True)
    Path(OUTCOMES, re.sub(r"[^\w.]+", "-", f"{job.name} {column}.json")).write_text(json.dumps(outcome))


def each_job(jobs, is_in_ci):
    marked = [pytest.param(job, id=job.name, marks=[] if is_in_ci(job) else pytest.mark.slow) for job in jobs]
    return pytest.mark.parametrize("job", marked)


@each_job(JOBS, lambda job: job.in_ci)
def test_check_passes(run, job):
    done = run("check")
    assert done.returncode == 0, done.output
    assert {"norm", "grads", "counted_once"} <= done.result["checks"].keys(), done.output


@each_job(JOBS, lambda job: job.in_ci and job.feature in ("FSDP", "ZeRO 3"))
def test_parity_passes(run, job):
    done = run("parity")
    assert (done.returncode, "and compared steps" in done.stdout) == (0, True), done.output
    assert {"norm", "synced", "parity"} <= done.result["checks"].keys(), done.output


@each_job([job for job in JOBS if job.fault], lambda job: job.in_ci and job.feature == "MoE")
def test_a_planted_fault_is_named(run, job):
    done = run(job.fault.command, job.fault.how)
    assert (done.returncode, tuple(done.causes)) == (1, job.fault.causes), done.output
    assert job.fault.fix in done.result["causes"][0]["fix"] and ".py:" in done.result["causes"][0]["site"], done.output
