"""Unedited training scripts, recorded on real ranks and compared with one device."""

import importlib.util

import pytest

from tests.conftest import read_lines
from tests.recorded_jobs import job

PLAIN = [
    ("", 2, "--ddp 2 --accumulate 2 --closure --compile", []),
    ("", 2, "--ddp 2 --bug sum-not-mean", ["gradient-factor ddp"]),
    ("", 2, "--fsdp1 2", []),
    ("", 2, "--fsdp1 2 --orig-params --bug shard-norm", ["never-reduced fsdp"]),
    ("", 2, "--fsdp 2 --two-optimizers --checkpoint", []),
    ("", 2, "--fsdp 2 --clip by-hand --bug shard-norm", ["never-reduced dp"]),
    ("", 2, "--fsdp 2 --scale-gradient layers.0.attention.q.weight=1.001", ["gradient-factor"]),
    ("", 4, "--fsdp 2 --tp 2", []),
    ("", 4, "--fsdp 2 --tp 2 --bug norm-not-in-plan --bug sum-not-mean", ["never-summed tp", "gradient-factor dp"]),
    ("", 2, "--tp 2 --bug replicas-counted", ["over-counted tp"]),
    ("", 4, "--pp 2 --fsdp 2 --accumulate 2", []),
    ("", 2, "--pp 2 --accumulate 2 --bug stage-norm", ["never-reduced pp"]),
    ("", 2, "--fsdp 2 --precision master", []),
    ("", 2, "--fsdp 2 --precision mixed --scale-gradient layers.0.attention.q.weight=1.1", ["gradient-factor"]),
    ("", 2, "--ddp 2 --precision scaler", []),
    ("", 0, "--precision scaler --bug no-unscale", ["clipped-before-unscale"]),
    ("--norm-type inf", 2, "--fsdp 2 --bug logs-local", ["local-logged"]),
    ("--moe", 2, "--ep 2 --fsdp 2", []),
    ("--moe", 2, "--ep 2 --bug experts-not-divided", ["gradient-factor dp"]),
]


@pytest.mark.parametrize(("common", "ranks", "own", "causes"), PLAIN)
def test_plain_torch(warm_recorder, common, ranks, own, causes):
    steps = ["--steps=1"] if "--precision" in own and not causes else []  # in 16 bits the weights then part
    warm_recorder.check(job("plain.py", 0, common), job("plain.py", ranks, f"{common} {own}"), causes, *steps)


@pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs requirements/example.txt")
@pytest.mark.parametrize(
    ("own", "causes"),
    [
        ("--batch 2 --accumulate 2", []),
        ("--batch 4 --per-rank-mean", ["token-weighting"]),
    ],
)
def test_the_trainer_of_transformers(recorder, own, causes):
    recorder.check(job("hf_trainer.py"), job("hf_trainer.py", 2, own), causes)


def test_declared_shards_are_compared_in_full(warm_recorder, tmp_path):
    shards = [("*.gate.weight", 0), ("*.up.weight", 0), ("*.down.weight", 1)]
    text = "".join(f'[[shard]]\nnames = "{names}"\ndim = {dim}\naxis = "tp"\n' for names, dim in shards)
    (tmp_path / "layout.toml").write_text(text)
    warm_recorder.check(job("plain.py"), job("plain.py", 2, "--plain-tp 2"), [], "--declare", tmp_path / "layout.toml")


def test_a_named_clip_has_its_norm_judged(warm_recorder):
    command = job("plain.py", 2, "--tp 2 --clip by-hand --bug replicas-counted")
    result = warm_recorder.check(job("plain.py"), command, ["over-counted tp"], "--clip=plain:clip_by_hand")
    assert "norm" in result["failed"]


def test_start_from_makes_other_weights_comparable(warm_recorder):
    reference, command = job("plain.py"), job("plain.py", 2, "--fsdp 2 --meta-init")
    code, result = warm_recorder.compare(warm_recorder.record(reference), warm_recorder.record(command))
    assert code == 5
    assert "--keep-weights" in result["unlock"]
    warm_recorder.check(reference, command, [], "--start-from", warm_recorder.record(reference, "--keep-weights"))


def test_dropout_is_not_comparable(warm_recorder):
    folders = (warm_recorder.record(job("plain.py", 0, f"--dropout 0.1 {own}")) for own in ("", "--accumulate 2"))
    code, result = warm_recorder.compare(*folders)
    assert (code, "dropout" in result["reason"]) == (5, True)


def test_norms_that_are_only_logged_are_not_taken_for_the_clip(warm_recorder):
    result = warm_recorder.check(job("small.py"), job("small.py", 0, "--clip by-hand --accumulate 2"), [])
    assert result["first_step"]["coefficient"]["values"][0] < 1


def test_a_parameter_keeps_its_name_whichever_module_is_called(warm_recorder):
    warm_recorder.check(job("small.py"), job("small.py", 0, "--wrap-later"), [])


def test_a_clip_after_the_update_fails_by_itself(warm_recorder):
    _, result, _ = read_lines(warm_recorder.record(job("small.py", 0, "--clip late")))
    assert result["diagnosis"].startswith("It clips only after the optimizer's step")


def test_ddp_and_fsdp_give_the_same_bits_before_the_clip(warm_recorder):
    _, result = warm_recorder.compare(
        *(warm_recorder.record(job("plain.py", 2, own)) for own in ("--ddp 2", "--fsdp 2"))
    )
    assert (result["status"], {param["reference_grade"] for param in result["params"]}) == ("pass", {"bitwise"})
