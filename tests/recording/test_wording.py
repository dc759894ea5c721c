"""What the terminal says of a user's job."""

import json
import re

import pytest

from clipcheck.recording.status import JobStatus
from tests import warm_jobs
from tests.warm_jobs import warm_job


def table_row(output, label):
    return re.split(r"  +", next(line for line in output.splitlines() if line.startswith(label)))[1:]


def small(arguments=""):
    return warm_job("small.py", 1, arguments)


@pytest.mark.ranks
def test_a_figure_that_is_wrong_only_in_the_probe_says_so_and_no_axis_has_a_made_up_name(tmp_path):
    done = warm_jobs.check(tmp_path, warm_job("accumulating.py", 2, "fsdp own-clip miscounts"))
    assert done.output.splitlines()[1].startswith("FAIL. job is wrong.")
    assert table_row(done.output, "coefficient") == ["1 here, WRONG in the probe"]
    assert table_row(done.output, "ranks") == ["2"] and "mesh dim 0" in done.output
    assert not re.search(r"dim0|world|\d{10}|worst of \d+ parameters\n", done.output), done.output


@pytest.mark.ranks
def test_a_job_with_no_clip_has_no_row_for_one(tmp_path):
    done = warm_jobs.parity(tmp_path, small("--clip none"), small("--clip none --accumulate 2"))
    assert "PASS. job agrees with one." in done.output and table_row(done.output, "true norm")
    for view in (done.output, (tmp_path / "report.md").read_text()):
        assert not re.search("clipped gradients|coefficient|after the clip", view), view


@pytest.mark.ranks
def test_a_job_without_a_verdict_is_not_called_judged_nor_its_reference_a_passed_case(tmp_path):
    done = warm_jobs.parity(tmp_path, small(), small("--unseeded"), "--no-align")
    assert "INCOMPLETE. job could not be judged in full. This ran" in done.output
    assert table_row(done.output, "verdict") == ["pass", "no verdict"] and "Judged" not in done.output


@pytest.mark.ranks
def test_the_first_fault_has_its_consequences_under_it(tmp_path):
    done = warm_jobs.parity(tmp_path, small("--max-norm 100"), small("--max-norm 100 --loss-factor 3"))
    assert re.findall(r"(?m)^ +\d\. .*", done.output) == ["  1. job: Gradients off by a factor"]
    assert re.search(
        r"So these are wrong too: the gradients that the optimizer gets.*\n.*small.py:\d+\.\n +Fix: ", done.output
    )


@pytest.mark.ranks
def test_a_true_norm_that_agrees_is_not_passed_off_as_the_jobs_own(tmp_path):
    done = warm_jobs.parity(tmp_path, small("--clip by-hand"), small("--clip by-hand --norm-factor 2"))
    assert done.code == 1 and table_row(done.output, "true norm")[-1].endswith("bitwise")
    assert "The norm that job itself takes is not compared" in (tmp_path / "report.md").read_text()


def test_progress_names_the_job_and_its_step(tmp_path, capsys):
    status, log = JobStatus("tp2", tmp_path, steps=3), tmp_path / "rank-0-node.jsonl"
    status.show()
    events = [
        (tmp_path / "hooked").touch,
        log.touch,
        lambda: log.write_text(json.dumps({"update": {"step": 1}}, separators=(",", ":")) + '\n{"update":{"step":2'),
        log.with_suffix(".probing").touch,
    ]
    for event in events:
        event()
        status.show()
        status.show()
    states = re.findall(r"tp2: (.*) \(\d+ s\)", capsys.readouterr().err)
    assert states == ["still starting: torch is loaded", "step 1 of 3", "step 2 of 3", "the probe step"]
