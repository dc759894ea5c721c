"""A job passes only if every check was made, on every parameter, with a bound that could fail."""

import json
import math
import random
import shutil
import types

import numpy as np
import pytest
import torch

from clipcheck import cli
from clipcheck.core.endings import Ending
from clipcheck.core.floats import round_to
from clipcheck.judge import comparable
from clipcheck.recording import folders
from clipcheck.recording.rank.passes import PassWatcher
from tests.made_up_jobs import FSDP, SHAPES, Job, compare, draw, power_of
from tests.recording.test_verdicts import (
    ON_DDP,
    ON_FSDP,
    ON_FSDP_TP,
    CountsCopies,
    NeverSummed,
    OwnNorm,
    Stages,
    Summed,
    causes,
)


def code_of(folder, *recordings):
    return cli.main(["compare", *map(str, recordings), f"--report-dir={folder / 'report'}"])


def with_norm(norm, **fields):
    return type("Job", (Job,), {"norm": lambda self, *given: norm(*given)})(**fields)


def counts_a_norm_weight_twice(true_norm, held, where):
    return math.sqrt(true_norm**2 + power_of(held[0][1], "bias"))


class SmallBiases(Job):
    def gradient(self, name, step, where):
        return super().gradient(name, step, where) / (2 if "bias" in name else 1)


def as_replicas(recording, ranks):
    """Copy the files of one device, which are what each of many replicas writes."""
    (file,) = recording.glob("*/rank-0-*.jsonl")
    text, values = file.read_text(), file.with_suffix(".bin").read_bytes()
    for rank in range(ranks):
        own = text.replace('"rank":0,"world_size":1', f'"rank":{rank},"world_size":{ranks}')
        file.with_name(f"rank-{rank}-made-up.jsonl").write_text(own.replace('"rank 0"', f'"rank {rank}"'))
        file.with_name(f"rank-{rank}-made-up.bin").write_bytes(values)
    return recording


@pytest.mark.parametrize("ranks", [2, 192])
@pytest.mark.parametrize("norm_dtype", ["bf16", "fp32"])
def test_a_norm_in_bf16_that_is_too_large_is_never_green(tmp_path, ranks, norm_dtype):
    common = {"dtype": "bf16", "norm_dtype": norm_dtype, "steps": 1}
    assert code_of(tmp_path, as_replicas(Job(**common).write(tmp_path / "right"), ranks)) == 0
    wrong = with_norm(lambda true_norm, *_: true_norm * 2**0.5, **common).write(tmp_path / "wrong")
    code = code_of(tmp_path, as_replicas(wrong, ranks))
    assert code == (5 if (ranks, norm_dtype) == (192, "bf16") else 1)


def test_a_norm_in_fp32_of_bf16_gradients_is_good_to_fp32(tmp_path, capsys):
    job = type("Job", (SmallBiases,), {"norm": lambda self, *given: counts_a_norm_weight_twice(*given)})
    code, result = compare(tmp_path, job(**ON_DDP, dtype="bf16", norm_dtype="fp32"))
    assert (code, causes(result, "parameters")) == (1, [("over-counted", ["layers.0.up.bias", "layers.1.up.bias"])])
    assert result["checks"]["norm"]["error"] < 2**-7
    assert "Training silently changed" in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(10))
def test_norms_of_tensors_in_bf16_that_are_joined_in_fp32_pass(tmp_path, seed):
    def norm(true_norm, held, where):
        return math.hypot(*(round_to(np.linalg.norm(values), "bf16") for values in held[0][1].values()))

    assert compare(tmp_path, with_norm(norm, **ON_DDP, dtype="bf16", norm_dtype="fp32", data_seed=seed))[0] == 0


def test_the_norm_after_a_hand_written_clip_shows_through_the_noise_of_bf16(tmp_path):
    common = {"found_by": "norm", "passes": {"dtypes": ["bf16"]}}
    assert compare(tmp_path / "right", Job(**common), Job(**ON_DDP, **common, noise=0.02))[0] == 0
    code, result = compare(
        tmp_path, Job(**common), with_norm(counts_a_norm_weight_twice, **ON_DDP, **common, noise=0.02)
    )
    assert (code, causes(result)) == (1, [("over-counted",)])


def test_a_hand_written_clip_in_fp32_of_bf16_gradients_is_held_to_that(tmp_path):
    common = {"found_by": "norm", "dtype": "bf16", "norm_dtype": "fp32"}
    assert compare(tmp_path / "right", Job(**common), Job(**ON_DDP, **common, noise=0.02))[0] == 0
    assert compare(tmp_path, Job(**common), with_norm(lambda norm, *_: norm * 1.01, **ON_DDP, **common))[0] == 5


def test_an_adaptive_clip_is_not_held_to_one_norm(tmp_path):
    class Halves(Job):
        def clipped(self, name, gradient, coefficient, where):
            return gradient * 0.43

        def norm(self, true_norm, held, where):
            return true_norm

    common = {"found_by": "norm", "passes": {"dtypes": ["bf16"]}}
    assert compare(tmp_path, Halves(**common), Halves(**ON_DDP, **common, noise=0.03))[1]["status"] == "pass"


class Silent(Job):
    def gradient(self, name, step, where):
        return super().gradient(name, step, where) * (name != "embed.weight")


class NoClip(Job):
    def clipped(self, name, gradient, coefficient, where):
        return gradient


IN_PART = {
    "zero gradient": (Silent(), Silent(**ON_FSDP), "`embed.weight` were zero in every step"),
    "idle clip": (Job(max_norm=1e3), Job(**ON_FSDP, max_norm=1e3), "Its clip never acted"),
    "no clip": (NoClip(found_by="backward"), NoClip(**ON_FSDP, found_by="backward"), "No clip changed"),
    "steps that the reference lacks": (Job(steps=1), Job(**ON_FSDP), "no update in steps 2 and 3"),
    "a hand-written clip on several ranks": (None, Job(**ON_FSDP, found_by="norm"), "could not be read"),
    "no root, by hand": (None, with_norm(lambda norm, *_: norm**2, found_by="norm"), "another norm in each step"),
}


@pytest.mark.parametrize(("reference", "job", "words"), IN_PART.values(), ids=IN_PART)
def test_a_job_that_is_judged_in_part_is_not_green(tmp_path, reference, job, words):
    code, result = compare(tmp_path, *filter(None, [reference, job]))
    assert (code, words in result.get("reason", "")) == (5, True), result.get("reason")


def test_a_job_that_says_it_has_no_clip_passes_and_a_clip_by_hand_on_one_device_too(tmp_path):
    assert compare(tmp_path / "none", NoClip(found_by="backward"), options=["--clip=none"])[0] == 0
    assert compare(tmp_path / "idle", Job(max_norm=1e3), options=["--clip=none"])[0] == 5
    assert compare(tmp_path / "by hand", Job(found_by="norm"))[0] == 0


def test_two_jobs_in_one_folder_are_not_green(tmp_path):
    right, wrong = Job(**ON_FSDP).write(tmp_path / "right"), OwnNorm(**ON_FSDP).write(tmp_path / "wrong")
    (wrong / "launch-made-up").rename(right / "launch-other")
    assert code_of(tmp_path, right) == 5


def leaving_out(is_left_out, *bases):
    class LeavesOut(*bases, Job):
        def is_given(self, name, where):
            return not is_left_out(name, where)

    return LeavesOut


@pytest.mark.parametrize(
    ("job", "code"),
    [
        (leaving_out(lambda name, where: "embed" in name)(), 0),
        (leaving_out(lambda name, where: "embed" in name)(**ON_FSDP), 0),
        (leaving_out(lambda name, where: "embed" in name and where["fsdp"] == 1)(**ON_FSDP), 1),
        (leaving_out(lambda name, where: where["pp"] == 1, Stages)({"pp": 2}), 1),
        (leaving_out(lambda name, where: "1.up" in name, Stages)({"pp": 2}), 5),
    ],
    ids=["one device", "every rank", "one rank", "a stage", "part of a stage"],
)
def test_leaving_a_parameter_out_is_a_policy_unless_a_rank_or_a_stage_does(tmp_path, job, code):
    assert compare(tmp_path, job)[0] == code


def test_a_job_is_held_to_the_references_policy(tmp_path):
    job = leaving_out(lambda name, where: "embed" in name)
    assert compare(tmp_path / "alike", job(), job(**ON_FSDP))[0] == 0
    assert causes(compare(tmp_path, Job(), job(**ON_FSDP))[1]) == [("left-out",)]


@pytest.mark.parametrize("found_by", ["norm", "backward"])
@pytest.mark.parametrize("clip", [OwnNorm, Job])
@pytest.mark.parametrize(("computes_in", "spread"), [("bf16", 0.1), ("fp32", 1.0)])
def test_a_hand_written_clip_beside_a_missing_sum_blames_no_other(tmp_path, found_by, clip, computes_in, spread):
    class Unsummed(clip):
        def gradient(self, name, step, where):
            whole = super().gradient(name, step, where)
            return whole * (1 + spread * draw(whole.shape, where)) if name == "layers.1.up.weight" else whole

    common = {"found_by": found_by, "passes": {"dtypes": [computes_in]}}
    _, result = compare(tmp_path, Job(**common), Unsummed(**ON_DDP, **common))
    assert causes(result, "parameters") == [("never-summed", ["layers.1.up.weight"])]


@pytest.mark.parametrize(("doubled", "code"), [("1.up.bias", 5), ("1.up", 1), ("bias", 1)])
def test_a_sum_that_may_have_stalled_is_not_laid_to_an_axis(tmp_path, doubled, code):
    class Doubled(Job):
        def gradient(self, name, step, where):
            return super().gradient(name, step, where) * (2 if doubled in name else 1)

    assert compare(tmp_path, Job(stalled="1.up"), Doubled(**ON_DDP))[0] == code


@pytest.mark.parametrize(
    ("rows", "dtype", "may_stall"), [(257, "bfloat16", 1), (256, "bfloat16", 0), (999, "float32", 0)]
)
def test_only_many_rows_in_16_bits_may_stall(rows, dtype, may_stall):
    watcher = PassWatcher()
    watcher.enter_module(torch.nn.LayerNorm(8), [torch.zeros(rows, 8, dtype=getattr(torch, dtype))])
    assert len(watcher.stalling_layers) == may_stall


def passes_over(batches, padding, side):
    watcher = PassWatcher()
    for batch in batches:
        ids = torch.nn.utils.rnn.pad_sequence(batch, True, padding, side)
        watcher.enter_module(torch.nn.Embedding(1, 1), [ids])
    return types.SimpleNamespace(name="one", number=1, passes=[watcher.passes])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("seed", range(20))
def test_the_same_samples_are_the_same_data_whatever_the_padding(seed, side):
    chance = random.Random(seed)
    samples = [torch.tensor(chance.sample(range(1, 1000), chance.randint(2, 9))) for _ in range(8)]
    padding, halves = chance.choice([0, 1000, 50256]), [samples[start : start + 2] for start in range(0, 8, 2)]
    samples.append(torch.arange(1, 24, 2))
    halves.append(samples[-1:])
    reference, job = passes_over([samples], padding, side), passes_over(halves, padding, side)
    assert comparable.other_data(types.SimpleNamespace(job=job, reference=reference)) is None
    halves[0][0] = halves[0][0] + 1
    assert comparable.other_data(types.SimpleNamespace(job=passes_over(halves, padding, side), reference=reference))


def known_options(tmp_path, capsys, *jobs):
    compare(tmp_path / "first", *jobs)
    capsys.readouterr()
    assert cli.main(["known", str(tmp_path / "first/report")]) == 0
    (tmp_path / "known.toml").write_text(capsys.readouterr().out)
    return [f"--known={tmp_path / 'known.toml'}"]


LATER_FAULTS = {
    "not cleared": lambda name, step, gradient: sum(gradient(each) for each in range(1, step + 1)),
    "another factor": lambda name, step, gradient: gradient(step) * (1.3 if step == 3 else 1),
    "turned": lambda name, step, gradient: gradient(step) + (step == 2 and "embed" in name) * draw(SHAPES[name]),
}


@pytest.mark.parametrize("fault", LATER_FAULTS.values(), ids=LATER_FAULTS)
def test_a_known_fault_hides_no_new_one_in_a_later_step(tmp_path, capsys, fault):
    class Both(Summed):
        def gradient(self, name, step, where):
            return fault(name, step, lambda step: Summed.gradient(self, name, step, where))

    options = known_options(tmp_path, capsys, Job(), Summed(**ON_FSDP))
    assert compare(tmp_path / "same", Job(), Summed(**ON_FSDP), options=options)[0] == 0
    assert compare(tmp_path / "both", Job(), Both(**ON_FSDP), options=options)[0] == 1


def test_a_known_fault_after_which_nothing_is_compared_is_not_green(tmp_path, capsys):
    options = known_options(tmp_path, capsys, Job(), NeverSummed(**ON_FSDP_TP))
    code, result = compare(tmp_path / "same", Job(), NeverSummed(**ON_FSDP_TP), options=options)
    assert (code, result["known"], "not compared in steps 2 and 3" in capsys.readouterr().out) == (5, True, True)
    assert cli.main(["diff", str(tmp_path / "first/report"), str(tmp_path / "same/report")]) == 5


class WrongAtLast(Job):
    def clipped(self, name, gradient, coefficient, where):
        return gradient * (1 if self.step == 3 and where["fsdp"] == 1 else coefficient)


def remove_something(chance, recording):
    """Remove a file, a folder, some lines or some bytes."""
    path = chance.choice(sorted(recording.rglob("*")))
    if path.is_dir():
        return shutil.rmtree(path)
    if chance.random() < 0.2:
        return path.unlink()
    data = path.read_bytes()
    parts = data.splitlines(keepends=True) if chance.random() < 0.7 else [bytes([each]) for each in data]
    start = chance.randrange(len(parts) or 1)
    stop = chance.choice([start + 1, chance.randrange(start, len(parts) + 1), len(parts)])
    return path.write_bytes(b"".join(parts[:start] + parts[stop:]))


@pytest.mark.parametrize("lists_contents", [True, False], ids=["today's", "the first release's"])
@pytest.mark.parametrize("job", [WrongAtLast({"fsdp": 2}, FSDP), CountsCopies(**ON_DDP)], ids=["late", "always"])
def test_removing_any_part_of_a_failing_recording_never_gives_0(tmp_path, job, lists_contents):
    whole = job.write(tmp_path / "whole")
    if lists_contents:
        folders.note_further_runs(whole, Ending("finished"))
    codes = {code_of(tmp_path, whole)}
    for seed in range(60):
        chance, recording = random.Random(seed), shutil.copytree(whole, tmp_path / str(seed))
        for _ in range(chance.randint(1, 3)):
            if any(recording.iterdir()):
                remove_something(chance, recording)
        codes.add(code_of(tmp_path, recording))
    assert codes == {1, 4, 5}


def test_the_loss_of_a_further_run_that_failed_is_not_green(tmp_path):
    recording = Job(**ON_DDP).write(tmp_path / "job")
    NeverSummed({"tp": 2}, steps=1).write(recording / folders.WITH_DROPOUT)
    folders.note_further_runs(recording, Ending("stopped"))
    assert code_of(tmp_path, recording) == 1
    shutil.rmtree(recording / folders.WITH_DROPOUT)
    assert code_of(tmp_path, recording) == 5


@pytest.mark.parametrize("text", ["", "[]", '{"how": "st'])
def test_a_damaged_ending_leaves_the_steps_to_be_judged(tmp_path, text):
    for job, code in ((Job(**ON_FSDP), 5), (OwnNorm(**ON_FSDP), 1)):
        recording = job.write(tmp_path / str(code))
        (recording / "launch-made-up/ending.json").write_text(text)
        assert code_of(tmp_path, recording) == code


def places_in(value):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield value, key
        yield from places_in(item)


def test_no_wrong_value_in_a_recording_gives_a_traceback(tmp_path):
    reference, whole = Job(steps=2).write(tmp_path / "one"), Job({"fsdp": 2}, FSDP, steps=2).write(tmp_path / "job")
    codes = set()
    for seed in range(150):
        chance = random.Random(seed)
        file = chance.choice(sorted(whole.glob("*/*.json*")))
        kept = file.read_text()
        lines = list(map(json.loads, kept.splitlines()))
        container, key = chance.choice(list(places_in(chance.choice(lines))))
        container[key] = chance.choice([10**9, -1, 0, 7, "nan", "x", [], None, 10**30])
        file.write_text("".join(json.dumps(line) + "\n" for line in lines))
        codes.add(code_of(tmp_path, reference, whole))
        file.write_text(kept)
    assert {4, 5} <= codes <= {0, 1, 4, 5}


def test_a_world_size_past_the_limit_is_refused(tmp_path, capsys):
    file = Job(**ON_DDP).write(tmp_path) / "launch-made-up/rank-1-made-up.jsonl"
    file.write_text(file.read_text().replace('"world_size":2', '"world_size":1000000000'))
    assert (code_of(tmp_path, tmp_path), "its world size is 1,000,000,000" in capsys.readouterr().err) == (4, True)
