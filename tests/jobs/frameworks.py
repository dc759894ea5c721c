"""The frameworks' own trainers, each in its pinned environment, against one device. `make jobs` runs this."""

import functools
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.recorded_jobs import job

LIGHTNING = ("lightning_trainer.py", "fabric-2.6.6", 0, "")
DEEPSPEED = ("deepspeed_engine.py", "deepspeed-0.19.8", 0, "--no-deepspeed")
TITAN = ("titan_trainer.py", "torchtitan-0.3.0", 1, "--same-weights")
MEGATRON = ("megatron_layers.py", "megatron-core-0.16.1", 1, "")
"""Each is a script, its environment, and the ranks and arguments of its reference."""

JOBS = [
    (LIGHTNING, 0, "--devices 2 --accumulate 2", []),
    (LIGHTNING, 2, "--devices 2 --bug token-mean", ["token-weighting"]),
    (LIGHTNING, 2, "--devices 2 --bug not-scaled-back", ["gradient-factor ddp"]),
    *((DEEPSPEED, 2, f"--stage {stage} {more}", []) for stage in range(4) for more in ("--accumulate 2", "--bf16")),
    (DEEPSPEED, 2, "--stage 2 --accumulate 4 --bug loss-divided-twice", ["gradient-factor"]),
    (DEEPSPEED, 2, "--stage 3 --bug embedding-averaged-twice", ["gradient-factor dp"]),
    (TITAN, 2, "--same-weights", []),
    (TITAN, 4, "--same-weights --parallelism.tensor_parallel_degree 2", []),
    (TITAN, 2, "--same-weights --bug blocks-averaged", ["gradient-factor fsdp"]),
    (MEGATRON, 2, "--tp 2 --sequence-parallel", []),
    (MEGATRON, 2, "--pp 2 --accumulate 2", []),
    (MEGATRON, 4, "--tp 2 --sequence-parallel --distributed-optimizer", []),
    (MEGATRON, 2, "--distributed-optimizer --bf16", []),
    (MEGATRON, 2, "--tp 2 --sequence-parallel --bug norm-not-summed", ["never-summed tp"]),
    (MEGATRON, 2, "--tp 2 --bug replica-flagged-split", ["over-counted tp"]),
]


@functools.cache
def python_of(environment):
    subprocess.run([sys.executable, "-m", "matrix.run", environment, "--build-only"], cwd=ROOT, check=True)
    return ROOT / ".envs" / environment / "bin/python"


@pytest.mark.parametrize(("framework", "ranks", "own", "causes"), JOBS, ids=[f"{row[0][1]} {row[2]}" for row in JOBS])
def test_a_framework(recorder, framework, ranks, own, causes):
    script, environment, *reference = framework
    python = python_of(environment)
    recorder.check(job(script, *reference, python), job(script, ranks, own, python), causes)


def test_torchtitan_starts_from_the_references_weights(recorder):
    script, python = TITAN[0], python_of(TITAN[1])
    reference = job(script, 1, "", python)
    command = job(script, 2, "--parallelism.tensor_parallel_degree 2", python)
    recorder.check(reference, command, [], "--start-from", recorder.record(reference))
