"""The frameworks' own trainers, each in its pinned environment, against one device. `make jobs` runs this."""

import pytest

from tests.recorded_jobs import job, python_of

LIGHTNING = ("lightning_trainer.py", "fabric-2.6.6", 0, "")
DEEPSPEED = ("deepspeed_engine.py", "deepspeed-0.19.8", 0, "--no-deepspeed")
MEGATRON = ("megatron_layers.py", "megatron-core-0.16.1", 1, "")
"""Each is a script, its environment, and the ranks and arguments of its reference."""

JOBS = [
    (LIGHTNING, 0, "--devices 2 --accumulate 2", []),
    (LIGHTNING, 2, "--devices 2 --bug token-mean", ["token-weighting"]),
    (LIGHTNING, 2, "--devices 2 --bug not-scaled-back", ["gradient-factor ddp"]),
    *((DEEPSPEED, 2, f"--stage {stage} {more}", []) for stage in range(4) for more in ("--accumulate 2", "--bf16")),
    *((DEEPSPEED, 2, f"--stage {stage} --bf16 --seed 1", []) for stage in range(4)),
    (DEEPSPEED, 2, "--stage 2 --accumulate 4 --bug loss-divided-twice", ["gradient-factor"]),
    (DEEPSPEED, 2, "--stage 3 --bug embedding-averaged-twice", ["gradient-factor dp"]),
    (MEGATRON, 2, "--tp 2 --sequence-parallel", []),
    (MEGATRON, 2, "--pp 2 --accumulate 2", []),
    (MEGATRON, 4, "--tp 2 --sequence-parallel --distributed-optimizer", []),
    (MEGATRON, 2, "--distributed-optimizer --bf16", []),
    (MEGATRON, 2, "--tp 2 --bf16 --seed 1", []),
    (MEGATRON, 2, "--tp 2 --sequence-parallel --bug norm-not-summed", ["never-summed tp"]),
    (MEGATRON, 2, "--tp 2 --bug replica-flagged-split", ["over-counted tp"]),
]


@pytest.mark.parametrize(("framework", "ranks", "own", "causes"), JOBS, ids=[f"{row[0][1]} {row[2]}" for row in JOBS])
def test_a_framework(recorder, framework, ranks, own, causes):
    script, environment, *reference = framework
    python = python_of(environment)
    done = recorder.parity(job(script, *reference, python), job(script, ranks, own, python))
    assert (done.returncode, done.causes) == (int(bool(causes)), causes), done.output
    assert {"norm", "synced", "parity"} <= done.result["checks"].keys()
    assert causes or "against one in steps 1 to 3" in done.stdout, done.output
