"""A repro script exits 1 while the fault is there, and 0 once it has gone."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from clipcheck import cli, repro
from clipcheck.core.errors import InputError
from clipcheck.core.results import Run
from clipcheck.reports.reading import Results, Section
from clipcheck.reports.writing import to_line
from tests.conftest import CPU, ROOT, SIM


def run_of(lab, impl, target=CPU):
    declared = lab.host(impl).declaration.to_record()
    return Run(versions={"torch": "2.13.0"}, device=target.device, backend=target.backend, impls={impl: declared})


def torchrun(script, tmp_path):
    """Runs the last command in the script's own header."""
    (tmp_path / "repro.py").write_text(script)
    arguments = shlex.split(re.findall(r"#\s+torchrun (.*)", script)[-1])
    command = [sys.executable, "-m", "torch.distributed.run", *arguments]
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("impl", "case", "words"),
    [
        ("torch", "planted/fsdp2/Linf/fp32/basic", "WRONG: logged norm is 2.0, should be 4.0"),
        ("fault:tied-counted-twice", "planted/pp2/L2/fp32/tied", "WRONG: norm is"),
        ("tests/subjects/unruly.py:off_by_1e_5", "planted/tp2/L1/fp32/partial-norms", "WRONG: gradient of"),
    ],
)
def test_it_shows_the_fault(lab, tmp_path, impl, case, words):
    script = repro.script(run_of(lab, impl), lab.run(impl, case))
    done = torchrun(script, tmp_path)
    assert (done.returncode, words in done.stdout) == (1, True), done.stdout + done.stderr
    assert ("import clipcheck" in script) == impl.startswith("fault:")


@pytest.mark.parametrize(
    ("impl", "case"),
    [("torch", "planted/fsdp2/L2/fp32/nan-on-rank-1"), ("control", "planted/fsdp2-ep2/L2/fp32/unused-expert")],
)
def test_it_exits_0_on_right_code(lab, tmp_path, impl, case):
    done = torchrun(repro.script(run_of(lab, impl), lab.run(impl, case)), tmp_path)
    assert (done.returncode, "the norm should be" in done.stdout) == (0, True), done.stdout + done.stderr


def test_a_script_for_gpus_runs_on_simulated_ones(lab, tmp_path):
    impl = "fault:reduces-a-cpu-tensor"
    script = repro.script(run_of(lab, impl, SIM), lab.run(impl, "planted/fsdp2/L2/fp32/basic", SIM))
    assert "init_process_group('nccl'" in script
    done = torchrun(script, tmp_path)
    assert (done.returncode, "No backend type associated with device type cpu" in done.stderr) == (1, True)


def test_a_trained_case_gives_its_rerun_command(lab, tmp_path, capsys):
    case = "trained/fsdp2/Linf/fp32/mlp"
    (tmp_path / "results.jsonl").write_text(to_line(run_of(lab, "torch")) + to_line(lab.run("torch", case)))
    assert cli.main(["repro", str(tmp_path), case]) == 0
    assert capsys.readouterr().out == f"clipcheck run --impl torch --case {case}\n"


def test_a_case_that_is_missing_or_did_not_run_is_refused(lab):
    results = Results([Section(run_of(lab, "torch"), [lab.run("torch", "planted/pp2/L2/fp32/basic")])])
    with pytest.raises(InputError, match="Did you mean"):
        repro.find(results, "planted/pp2/L2/fp32/basik", None)
    with pytest.raises(InputError, match="did not run"):
        repro.find(results, "planted/pp2/L2/fp32/basic", None)
