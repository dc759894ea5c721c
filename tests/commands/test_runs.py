"""The whole product, from the command line."""

import os
import shlex
import subprocess
import sys
import types
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from clipcheck.core.errors import InputError
from clipcheck.fixtures.plugin.gaps import gaps
from clipcheck.fixtures.plugin.paths import SUITES, Invocation, to_collect
from clipcheck.reports import reading
from tests import samples
from tests.conftest import ROOT, read_lines

SMALL = ("--layout", "FSDP=2", "--layout", "ddp2", "--profile", "quick", "--norm", "inf")


def verdicts(folder):
    lines = read_lines(folder)
    assert (lines[0]["kind"], lines[0]["schema"], lines[-1]["kind"]) == ("run", 1, "end")
    return {(r["impl"], r["id"]): (r["status"], r["failed"], r["known"], r["diagnosis"]) for r in lines[1:-1]}


@pytest.mark.slow
def test_verdicts_do_not_depend_on_workers_or_order(run_suite, tmp_path):
    ways = {"serial": ["-n", "0"], "parallel": ["-n", "2"], "shuffled": ["-n", "0", "-p", "tests.shuffle"]}
    runs = {name: run_suite(*SMALL, *arguments, folder=name) for name, arguments in ways.items()}
    assert [run.returncode for run in runs.values()] == [0, 0, 0], runs["serial"].stdout
    serial, parallel, shuffled = (verdicts(tmp_path / name) for name in ways)
    assert serial == parallel == shuffled
    assert list(serial) != list(shuffled)
    assert serial["torch", "planted/fsdp2/Linf/fp32/basic"][:3] == ("fail", ["logged"], True)
    assert "on cpu with gloo" in runs["serial"].stdout
    assert "are bitwise equal on" in (tmp_path / "serial/report.md").read_text()


def test_a_failure_gives_a_command_that_reruns_it(run_suite, tmp_path):
    impl = "tests/subjects/unruly.py:off_by_1e_5"
    first = run_suite(
        "--impl", impl, "--layout", "tp3", "--norm", "4", "--seed", "7", "-k", "clips_as_one_device and basic"
    )
    assert first.returncode == 1, first.stdout + first.stderr
    command = next(line for line in first.stdout.splitlines() if line.startswith("rerun: "))
    again = run_suite(*shlex.split(command)[3:], folder="again")
    assert (first.returncode, again.returncode) == (1, 1)
    (result,) = read_lines(tmp_path / "again")[1:-1]
    assert result["norms"] == next(r for r in read_lines(tmp_path / "report") if r.get("id") == result["id"])["norms"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--impl", "nothing"],
        ["--impl", "tests/subjects/right.py:_local"],
        ["--layout", "fsdp4-ep3"],
        ["--layout", "fsdp128"],
        ["--norm", "zero"],
        ["--known", "Makefile"],
        ["--case", "planted/fsdp2/L2/fp32/basik"],
        ["--seed", "-1"],
        ["tests/subjects/right.py"],
        ["--device", "cpu", "--backend", "nccl"],
        ["--sim-gpus", "2"],
        ["--device", "sim", "--sim-gpus", "0"],
    ],
)
def test_bad_input_exits_4_and_keeps_the_last_report(run_suite, tmp_path, arguments):
    (tmp_path / "report").mkdir()
    (tmp_path / "report/results.jsonl").write_text("earlier")
    run = run_suite(*arguments, "-n", "2")
    assert (run.returncode, run.stderr.count("ERROR"), "Traceback" in run.stderr) == (4, 1, False)
    assert (tmp_path / "report/results.jsonl").read_text() == "earlier"


def test_an_implementation_that_was_not_judged_is_not_green(run_suite):
    case = "planted/fsdp2-ep2/L2/fp32/plain-experts"
    run = run_suite("--impl", "control", "--impl", "tests.subjects.right:gathering", "--case", case)
    assert run.returncode == 5
    for words in ("gathering was not judged", "plain-tensor experts", "Write a Clipper"):
        assert words in run.stdout


def test_a_run_that_selects_nothing_replaces_the_last_report(run_suite, tmp_path):
    (tmp_path / "report").mkdir()
    (tmp_path / "report/report.md").write_text("# clipcheck report\n\nAll passed")
    run = run_suite("--impl", "control", "--layout", "fsdp1", "--profile", "quick", "-k", "nothing_has_this_name")
    assert (run.returncode, "Check -k" in run.stdout) == (5, True)
    assert [line["kind"] for line in read_lines(tmp_path / "report")] == ["run", "end"]
    assert "No case was judged" in (tmp_path / "report/report.md").read_text()


def test_of_the_default_pair_one_judged_implementation_is_enough(tmp_path):
    results = [samples.result(impl="control"), samples.result(impl="torch", status="unsupported")]
    read = reading.read([samples.write(tmp_path / "results.jsonl", results)])
    assert (len(list(gaps(read, needs_each=False))), len(list(gaps(read)))) == (0, 1)


def configured(*arguments):
    invocation = Invocation(("clipcheck", "run"), arguments)
    given = types.SimpleNamespace(args=arguments, dir=Path.cwd(), plugins=[invocation])
    return types.SimpleNamespace(args=[str(SUITES), *arguments], invocation_params=given)


@pytest.mark.parametrize(
    ("stray", "meant"),
    [
        ("my_clip.py", "--impl my_clip.py:clip"),
        ("my_clip.py:clip", "--impl my_clip.py:clip"),
        ("my_clip.py::clip", "--impl my_clip.py:clip"),
        ("torchtitan", "--impl torchtitan"),
        ("my_package.clipping", "--impl my_package.clipping:NAME"),
        (".", "--impl path/file.py:NAME"),
        ("quick", "--profile quick"),
        ("fsdp2-tp2", "--layout fsdp2-tp2"),
        ("inf", "--norm inf"),
        ("planted/fsdp2/L2/fp32/basic", "--case planted/fsdp2/L2/fp32/basic"),
    ],
)
def test_a_stray_argument_is_refused_with_the_command_that_was_meant(tmp_path, monkeypatch, stray, meant):
    (tmp_path / "my_clip.py").write_text("def helper(): ...\ndef clip(): ...")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError) as refusal:
        to_collect(configured(stray))
    assert str(refusal.value).endswith(f"Did you mean: clipcheck run {meant}")


@pytest.mark.parametrize("folder", ["", "suites/", f"{SUITES}/"])
def test_a_node_id_narrows_the_run(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    assert to_collect(configured(f"{folder}test_parity.py::test_x[a/b]")) == (f"{SUITES}/test_parity.py::test_x[a/b]",)


def test_a_known_failure_that_passes_is_reported(run_suite, tmp_path):
    case = "planted/fsdp1/L2/fp32/basic"
    (tmp_path / "k.toml").write_text(f'[[known]]\nimpl="control"\ncases="{case}"\nchecks="norm"\nreason="Once wrong."')
    run = run_suite("--impl", "control", "--case", case, "--known", str(tmp_path / "k.toml"))
    assert (run.returncode, "Known failure now passes" in run.stdout) == (0, True)


@pytest.mark.ranks
def test_an_installed_wheel_works_from_any_folder(tmp_path):
    def call(*command, **options):
        run = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True, **options)
        assert run.returncode == 0, run.stdout + run.stderr
        return run.stdout

    call("build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT)
    call("pip", "install", "--no-deps", "--target", tmp_path / "site", *(tmp_path / "dist").glob("*.whl"))
    (installed,) = distributions(path=[str(tmp_path / "site")])
    required = {Requirement(each).name for each in installed.requires}
    assert "pytest" in required and "torch" not in required
    assert {path.name.split("-")[0] for path in (tmp_path / "site").iterdir()} == {"bin", "clipcheck"}
    project = tmp_path / "my project"
    project.mkdir()
    (project / "my_file.py").write_text((ROOT / "tests/subjects/right.py").read_text())
    (project / "conftest.py").write_text("raise RuntimeError('the user\\'s conftest must not be loaded')")
    (project / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    options = ["--impl", "my_file.py:dividing", "--layout", "fsdp2", "--profile", "quick", "--norm", "1"]
    output = call("clipcheck", "run", *options, cwd=project, env=environment)
    assert str(tmp_path / "site") in output
    assert {line["status"] for line in read_lines(project / "clipcheck-report")[1:-1]} <= {
        "pass",
        "unsupported",
    }
