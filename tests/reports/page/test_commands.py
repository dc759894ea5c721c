"""A command that is copied from the page runs its case again."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from clipcheck.reports import reading
from tests.conftest import ROOT
from tests.made_up_jobs import Job, compare
from tests.recorded_jobs import job
from tests.recording.test_verdicts import ON_FSDP_TP, NeverSummed


def shell(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT)}
    return subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


def copied(page, within):
    button = page.locator(within).get_by_role("button", name="Copy the command").first
    button.click()
    expect(button).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


@pytest.mark.ranks
def test_a_hang_and_a_crash_on_shared_gpus_come_again(visit, tmp_path):
    impls = "--impl tests.subjects.unruly:sleeps --impl tests.subjects.unruly:segfaults"
    cases = "--case 'planted/fsdp[24]/L1/fp32/basic' --device sim --sim-gpus 2 --case-timeout 4"
    first = shell(f"clipcheck run {impls} {cases} --report-dir 'my report'", tmp_path)
    assert first.returncode == 1, first.stdout + first.stderr
    for status, ranks in (("hang", 2), ("crash", 4)):
        page = visit(tmp_path / "my report", f"#status={status}&layout=fsdp{ranks}")
        page.locator("#panel tbody a").first.click()
        done = shell(f"{copied(page, '#panel')} --report-dir again", tmp_path)
        ((_, result),) = reading.read([tmp_path / "again"])
        assert (result.id, result.status) == (page.inner_text("#panel-title"), status), done.stdout
        assert result.ran_on == ("shared GPUs" if ranks > 2 else "")


def test_a_recording_is_judged_again(visit, tmp_path):
    _, first = compare(tmp_path, Job(), NeverSummed(**ON_FSDP_TP))
    command = copied(visit(tmp_path / "report"), ".finding")
    (tmp_path / "report/results.jsonl").unlink()
    assert shell(command, tmp_path).returncode == 1
    assert reading.read([tmp_path / "report"]).sections[0].results[-1].diagnosis == first["diagnosis"]


PYTEST = f"pytest {ROOT}/suites -p no:cacheprovider"
RIGHT = shlex.join(job("small.py"))
SMALL = shlex.join(job("small.py", 0, "--clip late"))
AUDIT = """
import clipcheck, torch
model = torch.nn.Linear(3, 3)
model(torch.ones(3)).sum().backward()
clipcheck.audit(model, "fault:clip-not-applied", max_norm=0.1).save("my report")
"""
OUT = "--report-dir 'my report'"
FORMS = {
    "a planted case": f"clipcheck run --impl fault:inf-root --case planted/fsdp1/Linf/fp32/basic --seed 3 {OUT}",
    "a trained case": f"clipcheck run --impl fault:head-frozen --case 'trained/fsdp2/L2/fp32/mlp+3-micro*' {OUT}",
    "pytest": f"{PYTEST} --impl fault:inf-root --case parity/fsdp2/Linf/fp32/basic {OUT}",
    "a generated case": f"clipcheck fuzz --impl fault:clip-not-applied --examples 5 --max-ranks 2 {OUT}",
    "check": f"clipcheck check {OUT} -- {SMALL}",
    "parity": f"clipcheck parity {OUT} --run one={shlex.quote(RIGHT)} --run job={shlex.quote(SMALL)}",
    "record": f"clipcheck record --out 'my report' --steps 2 -- {SMALL}",
    "an audit": "python 'my audit.py'",
}


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_command_gives_its_finding_again(visit, tmp_path, form):
    (tmp_path / "my audit.py").write_text(AUDIT)
    first = shell(FORMS[form], tmp_path)
    assert (tmp_path / "my report/results.jsonl").exists(), first.stdout + first.stderr
    page = visit(tmp_path / "my report")
    command, title = copied(page, ".finding"), page.locator(".finding h4").first.inner_text()
    (tmp_path / "my report/results.jsonl").unlink()
    again = shell(command, tmp_path)
    (results,) = tmp_path.rglob("results.jsonl")
    assert visit(results).locator(".finding h4").first.inner_text() == title, again.stdout + again.stderr
