"""A flag that is missing from a real job shows, in each framework's pinned environment. `make jobs` runs this."""

import os
import subprocess

import pytest

from tests.conftest import ROOT, read_lines
from tests.recorded_jobs import VARIABLES, job, python_of

MEGATRON = "megatron-core-0.16.1"
pytestmark = pytest.mark.slow


def run(words):
    variables = os.environ | VARIABLES | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(words, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("environment", "audit", "cause"),
    [
        (MEGATRON, "megatron_tp", "left-out"),
        (MEGATRON, "megatron_ep", "never-reduced"),
        (MEGATRON, "megatron_tied", "over-counted"),
        ("deepspeed-0.19.8", "deepspeed", "left-out"),
        ("nemo-automodel-0.7.0", "automodel", "never-reduced"),
        ("veomni-0.1.12", "veomni", "never-reduced"),
    ],
)
def test_an_audit_keeps_the_jobs_flags(environment, audit, cause):
    *launcher, script, _ = job("audited_flags.py", 2, audit, python_of(environment))
    done = run([*launcher, *(["-m", "clipcheck.sim"] if environment == MEGATRON else []), script, audit])
    lines = [line for line in done.stdout.splitlines() if line.startswith("audit:")]
    assert (done.returncode, lines) == (0, ["audit: flagged pass", f"audit: unflagged fail {cause}"]), done.stderr


@pytest.mark.parametrize(
    ("trainer", "layout", "scenario", "cause", "parameter"),
    [
        ("Shard", "tp2", "mlp", "left-out", "blocks.0.mlp.up.weight"),
        ("Norm", "tp2", "mlp", "never-summed", "blocks.0.norm.weight"),
        ("Tied", "pp2", "transformer+2-microbatches", "over-counted", "embed.weight"),
        ("Expert", "ddp2-ep2", "moe", "shards-mixed", "blocks.0.mlp.experts.up"),
    ],
)
def test_megatrons_trainer_fails_without_a_flag(tmp_path, trainer, layout, scenario, cause, parameter):
    options = [f"--impl=tests/jobs/unflagged_megatron.py:{trainer}", f"--layout={layout}", f"--report-dir={tmp_path}"]
    case = f"--case=trained/{layout}/L2/fp32/{scenario}"
    done = run([python_of(MEGATRON), "-m", "clipcheck", "run", "--device=sim", case, *options])
    (result,) = (line for line in read_lines(tmp_path) if "status" in line and "id" in line)
    found = [(each["kind"], each.get("parameters")) for each in result["causes"]]
    assert done.returncode == 1 and (cause, [parameter]) in found, done.stdout


def test_an_audit_of_megatron_on_the_cpu_says_where_to_run_it():
    audit = "import clipcheck, torch; clipcheck.audit(torch.nn.Linear(2, 2), 'megatron', max_norm=1.0)"
    done = run([python_of(MEGATRON), "-c", audit])
    assert "-m clipcheck.sim" in done.stderr.splitlines()[-1], done.stderr
