"""The script behind the composite action."""

import os
import re
import runpy
import subprocess
import sys

import pytest

from clipcheck import cli
from clipcheck.core.results import ImplRecord
from tests import samples
from tests.conftest import ROOT


def as_variables(inputs):
    """Return the environment that action.yml gives the script. GitHub's own variables keep their names."""
    text = (ROOT / ".github/actions/clipcheck/action.yml").read_text()
    names = {
        name.upper().replace("-", "_"): variable for variable, name in re.findall(r"(\w+): \$\{\{ inputs.(\S+)", text)
    }
    return {names.get(name, name): value for name, value in inputs.items()}


@pytest.mark.ranks
def test_it_publishes_a_failing_run_and_expands_nothing(tmp_path):
    (tmp_path / "$(touch x) my clip.py").write_text("def clip(parameters, max_norm, norm_type):\n    return 1.0\n")
    inputs = {"IMPL": "control\n$(touch x) my clip.py:clip\n", "PROFILE": "quick", "KNOWN": ""}
    inputs |= {"ARGS": "--case 'planted/fsdp2/L2/fp32/basic' --layout fsdp2", "GITHUB_STEP_SUMMARY": "summary.md"}
    done = subprocess.run(
        [sys.executable, ROOT / ".github/actions/clipcheck/run.py"],
        cwd=tmp_path,
        env={**os.environ, **as_variables(inputs), "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stdout + done.stderr
    assert "1 of 2 judged cases failed" in (tmp_path / "summary.md").read_text()
    assert not (tmp_path / "x").exists()


def test_check_hands_the_whole_command_to_a_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in as_variables({"CHECK": "cd src && train --name 'a b'", "ARGS": "--steps 2"}).items():
        monkeypatch.setenv(name, value)
    calls = []
    monkeypatch.setattr(cli, "main", lambda arguments: calls.append(arguments) or 4)
    assert runpy.run_path(str(ROOT / ".github/actions/clipcheck/run.py"))["main"]() == 4
    job = ["--", "sh", "-c", "cd src && train --name 'a b'"]
    assert calls == [["check", "--steps", "2", "--report-dir=clipcheck-report", *job]]


PASSES, FAILS = samples.result("a"), samples.result("a", "fail", failed=["norm"])
OTHER = samples.result("b")


@pytest.fixture
def step(tmp_path, monkeypatch):
    """Runs the script with a stand-in for `clipcheck run`, and returns its exit code, summary and outputs."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "clipcheck-report"
    folder.mkdir()
    (folder / "report.md").write_text("the earlier report")
    os.utime(folder / "report.md", (0, 0))
    inputs = {"IMPL": "mine", "PROFILE": "quick", "KNOWN": "", "ARGS": ""}
    real = cli.main

    def run(code, results=None, baseline=None, **fields):
        def stand_in(arguments):
            if arguments[0] != "run":
                return real(arguments)
            if results is not None:
                samples.write(folder / "results.jsonl", results, **fields)
                (folder / "report.md").write_text("the new report")
            return code

        if baseline is not None:
            inputs["BASELINE"] = str(samples.write(folder / "results.jsonl", baseline).parent)
        for name, value in (
            as_variables(inputs) | {"GITHUB_STEP_SUMMARY": "summary", "GITHUB_OUTPUT": "outputs"}
        ).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(cli, "main", stand_in)
        (tmp_path / "outputs").touch()
        code = runpy.run_path(str(ROOT / ".github/actions/clipcheck/run.py"))["main"]()
        return code, (tmp_path / "summary").read_text(), (tmp_path / "outputs").read_text()

    return run


@pytest.mark.parametrize(("of_the_run", "of_the_step"), [(4, 4), (2, 2), (0, 5)])
def test_an_earlier_report_is_never_published(step, of_the_run, of_the_step):
    code, summary, outputs = step(of_the_run)
    assert (code, "the earlier report" in summary, outputs) == (of_the_step, False, "")


@pytest.mark.parametrize(
    ("baseline", "results", "of_the_run", "of_the_step"),
    [
        ([FAILS], [FAILS], 1, 0),
        ([PASSES], [FAILS], 1, 1),
        ([OTHER], [OTHER, FAILS], 1, 1),
        ([PASSES, OTHER], [OTHER], 0, 1),
        ([FAILS], [FAILS], 2, 2),
    ],
    ids=["failed before", "broke", "newly judged", "no longer run", "interrupted"],
)
def test_only_failures_of_the_baseline_are_forgiven(step, tmp_path, baseline, results, of_the_run, of_the_step):
    code, summary, outputs = step(of_the_run, results, baseline)
    assert (code, outputs) == (of_the_step, "reported=true\n")
    assert "```text\n" in summary and summary.endswith("the new report")
    expected = samples.write(tmp_path / "expected.jsonl", baseline)
    assert (tmp_path / "clipcheck-report/baseline.jsonl").read_text() == expected.read_text()


def test_a_forgiven_failure_does_not_hide_an_implementation_that_was_not_judged(step):
    code, summary, _ = step(1, [FAILS], [FAILS], impls={"trainer": ImplRecord(kind="trainer")})
    assert (code, "trainer" in summary) == (5, True)
