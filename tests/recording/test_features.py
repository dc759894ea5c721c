"""Jobs with features that engines turn on by default."""

import re
import subprocess
import sys

import pytest

from clipcheck.core.errors import InputError
from clipcheck.fixtures import case_runner
from tests import warm_jobs
from tests.conftest import ROOT
from tests.recorded_jobs import job
from tests.warm_jobs import warm_job


def accumulating(arguments, ranks=2):
    return warm_job("accumulating.py", ranks, arguments)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("ddp fused-adam scaler overflows --steps 20", "skipped steps 1"),
        ("by-hand frozen-float8", "counts once"),
    ],
)
def test_a_right_job_passes(tmp_path, arguments, words):
    done = warm_jobs.check(tmp_path, accumulating(arguments))
    assert (done.code, words in done.output) == (0, True), done.output


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("reference", "own", "cause", "words"),
    [
        ("ddp undivided-term --microbatches 1", "ddp undivided-term", "loss-term", "weighs 3 times"),
        ("fsdp orthogonalises no-clip", "fsdp orthogonalises no-clip", "transformed-early", "split between ranks"),
    ],
)
def test_a_difference_from_the_reference_gets_its_cause(tmp_path, reference, own, cause, words):
    done = warm_jobs.parity(tmp_path, accumulating(reference, 1), accumulating(own))
    assert (done.code, done.causes, words in done.result.get("diagnosis", "")) == (1, [cause], True), done.output


@pytest.mark.ranks
@pytest.mark.parametrize("has_reference", [False, True])
def test_a_layer_that_lacks_a_collective_is_named_and_not_the_norm_before_it(tmp_path, has_reference):
    wrong = warm_job("plain.py", 2, "--plain-tp 2 --bug input-not-summed")
    done = (
        warm_jobs.parity(tmp_path, warm_job("plain.py", 1), wrong)
        if has_reference
        else warm_jobs.check(tmp_path, wrong)
    )
    assert (done.code, done.causes) == (1, ["missing-collective tp"]), done.output
    assert re.search("`layers.1.mlp.gate` is the last .* `layers.1.mlp_norm` the first", done.result["diagnosis"])


@pytest.mark.ranks
def test_a_gradient_that_is_lost_in_every_step_is_not_also_stale(tmp_path):
    done = warm_jobs.parity(tmp_path, accumulating("ddp", 1), accumulating("by-hand loses-embedding"))
    assert (done.code, done.causes) == (1, ["lost-gradient"]), done.output


@pytest.mark.parametrize("captured", ["passes", "step"])
def test_record_breaks_no_capture_and_changes_no_bit(recorder, tmp_path, captured):
    words = job("cuda_graph.py", 2, captured)
    simulated = [*words[:-2], "-m", "clipcheck.sim", *words[-2:]]
    environment = recorder.environment | {"PYTHONPATH": str(ROOT / "tests/jobs")}
    alone = subprocess.run(simulated, env=environment, capture_output=True, text=True, check=True)
    recorded = recorder.clipcheck("record", "--out", tmp_path, "--device=sim", "--", *words)
    endings = re.findall(r"rank \d ends with [\d.e+-]+", alone.stdout)
    assert len(endings) == 2 and all(ending in recorded.stdout for ending in endings), recorded.stdout
    assert (recorded.returncode, "CUDA graph" in recorded.stdout) == (0, True), recorded.stdout


@pytest.mark.parametrize(
    ("arguments", "code", "causes"),
    [
        ("passes", 0, []),
        ("step", 0, []),
        ("passes graph-lacks-reduction", 1, ["never-summed"]),
        ("step graph-lacks-reduction", 1, ["weights-differ"]),
        ("step no-warm-up", 5, []),
    ],
)
def test_check_judges_what_a_graph_leaves_to_be_seen(warm_recorder, arguments, code, causes):
    done = warm_recorder.check_alone(job("cuda_graph.py", 2, arguments), "--device=sim")
    assert (done.returncode, [cause.split()[0] for cause in done.causes]) == (code, causes), done.output


def test_a_wrapped_function_can_be_pickled(recorder, tmp_path):
    program = (
        "import pickle, torch\n"
        "for function in (torch.nn.utils.clip_grad_norm_, torch.nn.utils.get_total_norm, torch.autograd.backward):\n"
        "    print('same:', pickle.loads(pickle.dumps(function)) is function)"
    )
    done = recorder.clipcheck("record", "--out", tmp_path, "--", sys.executable, "-c", program)
    assert done.stdout.count("same: True") == 3, done.stdout + done.stderr


def test_a_job_on_too_old_a_torch_runs_and_is_told_so(recorder, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/torch.py").write_text("__version__ = '2.4.1+cu121'")
    (tmp_path / "job/train.py").write_text("import torch\nprint('it has run')")
    done = recorder.clipcheck("record", "--out", tmp_path / "run", "--", sys.executable, tmp_path / "job/train.py")
    assert done.returncode == 5 and "it has run" in done.stdout, done.stdout + done.stderr
    assert "(torch 2.4.1+cu121): it is too old" in " ".join(done.stdout.split())


def test_the_suite_refuses_a_torch_that_is_too_old_or_missing(monkeypatch):
    monkeypatch.setattr(case_runner.importlib.metadata, "version", lambda _: "2.8.0")
    with pytest.raises(InputError, match=r"has torch 2\.8\.0\. The suite needs torch 2\.9"):
        case_runner.survey(None)
    monkeypatch.setattr(case_runner.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="torch is not installed"):
        case_runner.survey(None)
