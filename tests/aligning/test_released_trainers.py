"""The plain command on frameworks' own scripts, from their released packages, each in a pinned environment."""

import functools
import subprocess

import pytest

from tests.conftest import ROOT
from tests.recorded_jobs import job, planted, python_of

slow = pytest.mark.slow
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
TRL = (
    "--model_name_or_path model --dataset_name texts --use_peft --per_device_train_batch_size 2 "
    "--output_dir out --save_steps 1 --report_to none"
)
SMALL = "--training.seq_len 32 --training.local_batch_size 2"
TITAN = {
    "0.2.2": f"--model.name llama3 --model.flavor debugmodel --model.hf_assets_path model {SMALL} "
    "--training.dataset c4_test --training.dataset_path texts",
    "0.3.0": f"--module llama3 --config llama3_debugmodel --hf_assets_path model {SMALL} "
    "--dataloader.dataset_path texts",
}


@pytest.fixture(scope="module")
def parity(recorder, tmp_path_factory):
    @functools.cache
    def folder_for(environment):
        folder = tmp_path_factory.mktemp(environment)
        weights = ["--with-weights"] * environment.startswith("trl")
        subprocess.run([python_of(environment), ROOT / "tests/jobs/make_assets.py", folder, *weights], check=True)
        return folder

    def run(environment, module, ranks, common, own, bug):
        python, folder = python_of(environment), folder_for(environment)
        command = planted(bug, job(f"-m {module}", 2, f"{common} {own}", python))
        reference = job(f"-m {module}", ranks, common, python)
        done = recorder.parity(reference, command, cwd=folder, HF_HOME=str(folder / "cache"), **OFFLINE)
        assert "from bf16" in done.stdout and "no GPU was used" in done.stdout, done.output
        assert not list(folder.glob("out/*"))
        return done

    return run


def assert_verdict(done, causes):
    assert (done.returncode, done.causes) == (int(bool(causes)), causes), done.output
    assert causes or "against one in steps 1 to 3" in done.stdout


@pytest.mark.parametrize(
    ("bug", "causes"),
    [
        ("", []),
        pytest.param("never-summed", ["never-summed ddp"], marks=slow),
        pytest.param("divided-twice", ["gradient-factor ddp"], marks=slow),
        pytest.param("lora-negated", ["gradient-factor"], marks=slow),
    ],
)
def test_trl(parity, bug, causes):
    assert_verdict(parity("trl-1.21.0", "trl.scripts.sft", 0, TRL, "", bug), causes)


@pytest.mark.parametrize(
    ("version", "own", "bug", "causes"),
    [
        ("0.2.2", "", "", []),
        pytest.param("0.2.2", "--parallelism.tensor_parallel_degree 2", "", [], marks=slow),
        pytest.param("0.2.2", "--parallelism.context_parallel_degree 2", "", [], marks=slow),
        pytest.param("0.2.2", "", "divided-twice", ["gradient-factor fsdp"], marks=slow),
        pytest.param("0.2.2", "", "shards-not-summed", ["never-summed fsdp"], marks=slow),
        pytest.param("0.3.0", "", "", [], marks=slow),
    ],
)
def test_torchtitan(parity, version, own, bug, causes):
    assert_verdict(parity(f"torchtitan-trainer-{version}", "torchtitan.train", 1, TITAN[version], own, bug), causes)
