"""`clipcheck fuzz` on real ranks."""

import itertools
import shlex
import signal
import subprocess
import sys

import pytest

from clipcheck import cli, repro
from clipcheck.core.layouts import parse_layout
from clipcheck.core.results import Run
from clipcheck.fixtures.generated import series, soundness
from clipcheck.fixtures.generated.space import elements_of
from clipcheck.fixtures.searching.search import Search
from clipcheck.fixtures.selection import Selection
from clipcheck.known import Entry, Matcher
from clipcheck.known.cause_patterns import CausePattern
from clipcheck.reports import reading
from clipcheck.reports.findings import ranked_findings
from clipcheck.reports.reading import Results, Section
from clipcheck.reports.tally import groups_of
from tests.conftest import CPU, ROOT, SIM, eventually
from tests.repro.test_repro import run_of, torchrun

TWO_FAULTS = "tests/subjects/searched.py:two_faults"


def search(lab, impl, count, selection=Selection(max_ranks=2), target=CPU, known=(), seed=0):  # noqa: B008
    """Return the results that are no failures, and the failures."""
    matcher = Matcher(known, run_of(lab, impl, target))
    searching = Search(lab.bench(target=target), lab.host(impl, target), selection, matcher, lambda result: None)
    small = (case for case in series.series(selection, seed) if elements_of(case) < 10_000)
    return list(filter(None, map(searching.take, itertools.islice(small, count)))), searching.failures


@pytest.mark.parametrize(("target", "seed"), [(CPU, 1), (SIM, 2)], ids=["cpu", "sim"])
def test_right_code_passes(lab, target, seed):
    results, failures = search(lab, "control", 100, Selection(), target, seed=seed)
    assert [(each.id, each.diagnosis) for each in failures] == []
    assert sum(result.status == "pass" for result in results) == 100


def test_state_about_the_layout_may_be_kept_for_the_process(lab):
    selection = Selection(layouts=(parse_layout("pp2"), parse_layout("fsdp2")))
    results, failures = search(lab, "tests.subjects.searched:keeps_its_pipeline", 160, selection)
    assert (failures, len(results), lab.bench().mixes_layouts) == ([], 160, False)


def test_a_failure_that_new_ranks_do_not_repeat_is_still_reported(lab):
    _, (failure,) = search(lab, "tests.subjects.searched:tires", 250, Selection(layouts=(parse_layout("fsdp1"),)))
    assert "passes on new ones" in failure.notes[0]


def test_two_searches_with_one_seed_give_the_same_results(lab):
    def found():
        results, failures = search(lab, "fault:vectors-left-out", 20, Selection(layouts=(parse_layout("fsdp2"),)))
        return [(each.id, each.status, each.norms, each.diagnosis) for each in (*results, *failures)]

    first = found()
    assert {status for _, status, _, _ in first} >= {"pass", "fail"}
    assert found() == first


@pytest.mark.parametrize(
    ("case_id", "cause"),
    [
        ("L3/bf16+fp16/linear=1:plain:dtype=fp16:gain=6,linear=1:plain:dtype=bf16,call", "overflow"),
        ("L2/fp16+fp64/linear=1:plain:dtype=fp16:gain=8,linear=1:plain:dtype=fp64,call", "overflow"),
        ("L100/fp16/linear=1:plain:gain=4,linear=15:plain,call:scale=-8", "underflow"),
    ],
)
def test_a_power_that_leaves_the_range_of_fp16_is_named_whatever_else_the_case_has(lab, case_id, cause):
    case = soundness.parse(f"generated/fsdp1/{case_id}")
    assert lab.run("tests.subjects.searched:powers_in_their_own_dtype", case).cause == cause


def test_a_case_that_dtensor_gathers_wrongly_is_skipped_when_it_is_named(lab):
    case = "generated/fsdp2-cp2-ep2/L2/fp32/experts=2:efsdp=P:ep=S0,call,ranks=1.0.2.3"
    assert lab.run("tests.subjects.right:gathering", case).status == "skip"


def test_a_known_failure_does_not_end_the_search(lab):
    entry = Entry((TWO_FAULTS,), ("*",), ("error",), "It is on the list.", causes=(CausePattern("raises"),))
    _, failures = search(lab, TWO_FAULTS, 40, known=[entry])
    assert {(each.cause, each.known) for each in failures} == {("raises", True), ("exponent", False)}


def test_a_fault_on_a_rare_input_ranks_below_a_loud_one(lab):
    rare = lab.run("fault:imaginary-part-dropped", "generated/fsdp1/L2/fp32/linear=1:fsdp=R:complex,call")
    loud = lab.run("tests.subjects.unruly:always_raises", "generated/fsdp1/L2/fp32/linear=1:fsdp=R,call")
    findings = ranked_findings(groups_of(Results([Section(Run(), [rare, loud])]))[0])
    assert [each.rank for each in findings] == ["An error on all ranks", "Training silently changed, on a rare input"]


EVERYTHING = (
    "generated/fsdp2-tp2/L1.5/bf16+fp32/"
    "linear=4x2x2x2:tp=S0:fsdp=Pavg:names=none:dtype=fp32:complex:memory=channels-last,"
    "norm=4:flat=S0:dtype=bf16:gain=4:memory=bucket:weight-dtype=fp32:weight=replicated,"
    "bias=3:fsdp=Pmax:dtype=fp32:frozen,linear=4:tp=S0:plain:dtype=fp32:memory=gaps,"
    "call:missing-part=3:replicated=1,call:salt=1:p=inf:left-out=0,ranks=0.2.1.3,result=kept"
)


@pytest.mark.parametrize(("impl", "code"), [("control", 0), ("fault:result-buffer-reused", 1)])
def test_a_script_holds_every_kind_of_input(lab, tmp_path, impl, code):
    done = torchrun(repro.script(run_of(lab, impl), lab.run(impl, EVERYTHING)), tmp_path)
    assert (done.returncode, done.stdout.count("the norm should be")) == (code, 8), done.stdout + done.stderr
    assert ("an earlier norm was" in done.stdout) == bool(code)


def command(*words):
    return subprocess.run(
        [sys.executable, "-m", "clipcheck", *map(str, words)], cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.ranks
def test_each_fault_is_reported_once_and_can_be_rerun_and_recorded(tmp_path):
    options = ["--impl", TWO_FAULTS, "--examples", 60, "--max-ranks", 2, "--seed", 4]
    done = command("fuzz", *options, "--report-dir", tmp_path / "first")
    results = reading.read([tmp_path / "first"])
    failures = {result.cause: result for _, result in results if result.problems}
    assert (done.returncode, sum(bool(result.problems) for _, result in results)) == (1, 2), done.stdout + done.stderr
    assert failures["raises"].id == "generated/fsdp1/L2/fp32/linear=1:fsdp=P,call"
    assert "more failed as a listed case does" in done.stdout
    assert "1 rank, 1 parameter, 2 elements and 1 call" in (tmp_path / "first/report.md").read_text()

    (tmp_path / "known.toml").write_text(command("known", tmp_path / "first").stdout)
    other = command("fuzz", *options, "--seed=5", "--known", tmp_path / "known.toml", "--report-dir", tmp_path / "next")
    assert (other.returncode, "2 known failures" in other.stdout) == (0, True), other.stdout
    assert "more failed" in other.stdout

    rerun = shlex.split(results.sections[0].run.rerun_command(TWO_FAULTS, failures["exponent"].id))
    done = command(*rerun[1:], "--seed", 9, "--report-dir", tmp_path / "third")
    ((_, result),) = reading.read([tmp_path / "third"])
    assert (done.returncode, result.norms, result.diagnosis) == (
        1,
        failures["exponent"].norms,
        failures["exponent"].diagnosis,
    )


@pytest.mark.ranks
def test_a_search_that_is_stopped_writes_its_report_and_is_not_green(tmp_path):
    words = [sys.executable, "-m", "clipcheck", "fuzz", "--impl=control", "--max-ranks=1", f"--report-dir={tmp_path}"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        file = tmp_path / "results.jsonl"
        assert eventually(lambda: file.exists() and file.read_text().count("\n") > 3, 120)
        process.send_signal(signal.SIGTERM)
        assert "INCOMPLETE" in process.communicate()[0]
    assert (process.returncode, (tmp_path / "report.html").exists()) == (2, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--seconds", "0"], "above 0"),
        (["--seconds", "nan"], "above 0"),
        (["--examples", "0"], "from 1 up"),
        (["--seed", "-1"], "from 0 up"),
        (["--layout", "fsdp128", "--max-ranks", "128"], "up to 64 ranks"),
        (["--impl", "contrl"], "control"),
    ],
)
def test_bad_input_is_refused(words, message, capsys):
    assert cli.main(["fuzz", *words]) == 4
    assert message in capsys.readouterr().err
