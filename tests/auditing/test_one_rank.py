"""`clipcheck.audit` in one process: what a pass needs, the loss scale, odd parameters, and saving."""

import copy
import gc
import json
import math
import os
import shlex
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, get_total_norm

import clipcheck
from clipcheck.auditing.command import job_command
from clipcheck.reports import reading
from tests.recorded_jobs import VARIABLES
from tests.subjects.audited import state, summary


def trained(scaler=None, autocast=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))
    with torch.autocast("cpu", enabled=autocast):
        loss = model(torch.randn(12, 16)).float().square().mean()
    (loss if scaler is None else scaler.scale(loss)).backward()
    return model


def norm_of(parameters, norm_type=2.0):
    return get_total_norm([parameter.grad for parameter in parameters], norm_type)


def never_clips(parameters, max_norm, norm_type):
    return norm_of(parameters, norm_type)


def causes(result):
    return summary(result)[2]


UNTELLING = {
    "one inf": (lambda model: model[0].weight.grad[0, 0].fill_(math.inf), 0.1),
    "one NaN": (lambda model: model[0].weight.grad[0, 0].fill_(math.nan), 0.1),
    "all NaN": (lambda model: [each.grad.fill_(math.nan) for each in model.parameters()], 0.1),
    "all zero": (lambda model: model.zero_grad(set_to_none=False), 0.1),
    "below max_norm": (lambda model: None, 100.0),
    "no threshold": (lambda model: None, math.inf),
    "already clipped": (lambda model: clip_grad_norm_(model.parameters(), 0.1), 0.1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", UNTELLING)
def test_gradients_that_try_no_clipping_are_followed_by_stand_ins(kind, dtype):
    model, (spoil, max_norm) = trained().to(dtype), UNTELLING[kind]
    spoil(model)
    before = state(model.parameters())
    wrong, right = (clipcheck.audit(model, clip, max_norm) for clip in (never_clips, clip_grad_norm_))
    assert (bool(wrong), causes(wrong), bool(right)) == (False, ["not-scaled"], True), f"{wrong}\n{right}"
    assert "stand-in gradients" in str(wrong) and "stand-in gradients" in str(right)
    assert ("already clipped" in str(right)) == (kind == "already clipped")
    assert right.norm == pytest.approx(float(norm_of(model.parameters())), rel=0.01, nan_ok=True)
    assert state(model.parameters()) == before


def test_ordinary_gradients_need_one_call(capsys):
    def clip(parameters, max_norm, norm_type):
        print(max_norm)
        return clip_grad_norm_(parameters, max_norm, norm_type)

    result = clipcheck.audit(trained(), clip, 0.1)
    assert (result.ok, result.notes, capsys.readouterr().out) == (True, (), "0.1\n")


def test_a_zero_gradient_does_not_hide_that_it_is_left_out():
    model = trained()
    model[0].weight.grad.zero_()
    result = clipcheck.audit(model, lambda parameters, *rest: clip_grad_norm_(parameters[1:], *rest), 0.1)
    assert (causes(result)[0], "`0.weight`" in result.diagnosis) == ("left-out", True), str(result)


def test_a_clip_with_a_fixed_threshold_is_not_accused_on_stand_ins():
    assert clipcheck.audit(trained(), lambda parameters, *_: clip_grad_norm_(parameters, 50.0), 50.0).ok


def test_a_clip_may_leave_alone_gradients_that_are_already_clipped():
    def clip(parameters, max_norm, norm_type):
        norm = norm_of(parameters, norm_type)
        return clip_grad_norm_(parameters, max_norm, norm_type) if norm > max_norm else norm

    model = trained()
    clip_grad_norm_(model.parameters(), 0.01)
    result = clipcheck.audit(model, clip, 0.01)
    assert (result.ok, "already clipped" in str(result)) == (True, True), str(result)


def test_gradients_without_elements_are_not_a_pass():
    weight = nn.Parameter(torch.zeros(0))
    weight.grad = torch.zeros(0)
    result = clipcheck.audit([weight], never_clips)
    assert (result.status, bool(result)) == ("skip", False)


def scaled_job(scale=2.0**16):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    model = trained(scaler)
    return model, torch.optim.SGD(model.parameters(), 0.1), scaler


def scaled_clip(kind, optimizer, scaler):
    def clip(parameters, max_norm, norm_type):
        scale = scaler.get_scale()
        if kind in ("unscales first", "raises", "updates", "doubles the norm"):
            scaler.unscale_(optimizer)
        if kind == "raises":
            raise KeyError("after unscaling")
        if kind == "updates":
            scaler.update(4.0)
        if kind == "unscales by hand":
            for parameter in parameters:
                parameter.grad.div_(scale)
        factor = scale if kind.startswith("scales max_norm") else 1
        norm = clip_grad_norm_(parameters, max_norm * factor, norm_type)
        if kind == "unscales last":
            scaler.unscale_(optimizer)
        if kind == "doubles the norm":
            return 2 * norm
        return norm / scale if kind.endswith("divides the norm") else norm

    return clip


SCALED_CLIPS = {
    "unscales first": [],
    "updates": [],
    "scales max_norm, and divides the norm": [],
    "never unscales": ["clipped-before-unscale"],
    "unscales last": ["clipped-before-unscale"],
    "only divides the norm": ["clipped-before-unscale"],
    "scales max_norm": ["scaled-norm"],
    "unscales by hand": ["unscaled-twice"],
    "doubles the norm": ["miscounted"],
    "raises": ["raises"],
}


@pytest.mark.parametrize("max_norm", [0.1, 10.0])
@pytest.mark.parametrize("scale", [2.0**16, 1000.0])
@pytest.mark.parametrize("kind", SCALED_CLIPS)
def test_a_clip_is_judged_by_what_the_optimizer_would_get(kind, scale, max_norm):
    model, optimizer, scaler = scaled_job(scale)
    result = clipcheck.audit(model, scaled_clip(kind, optimizer, scaler), max_norm, scaler=scaler)
    assert (result.ok, causes(result)[:1]) == (not SCALED_CLIPS[kind], SCALED_CLIPS[kind]), str(result)
    assert result.norm == pytest.approx(float(norm_of(trained().parameters())))


@pytest.mark.parametrize("overflows", [False, True])
@pytest.mark.parametrize("audited", ["with the scaler", "without it", "one layer"])
@pytest.mark.parametrize("kind", ["unscales first", "unscales last", "updates", "raises"])
def test_the_next_step_is_the_same_as_without_an_audit(kind, audited, overflows):
    def step(audit):
        model, optimizer, scaler = scaled_job()
        if overflows:
            model[2].bias.grad[0] = math.inf
        if audit:
            options = {"scaler": scaler} if audited == "with the scaler" else {}
            part = model[2] if audited == "one layer" else model
            result = clipcheck.audit(part, scaled_clip(kind, optimizer, scaler), 0.1, **options)
            assert causes(result) == SCALED_CLIPS[kind], str(result)
        scaled_clip("unscales first", optimizer, scaler)(list(model.parameters()), 0.1, 2.0)
        scaler.step(optimizer)
        scaler.update()
        return [each.tolist() for each in model.parameters()], scaler.state_dict(), sorted(vars(scaler))

    methods = dict(vars(torch.amp.GradScaler))
    assert step(audit=True) == step(audit=False)
    assert dict(vars(torch.amp.GradScaler)) == methods


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_job_may_unscale_before_the_audit(is_frozen, monkeypatch):
    model, optimizer, scaler = scaled_job()
    scaler.unscale_(optimizer)
    if is_frozen:
        monkeypatch.setattr(gc, "get_objects", list)
    assert clipcheck.audit(model, clip_grad_norm_, 0.1, scaler=scaler, reference=trained()).ok


def test_one_of_two_optimizers_is_not_unscaled():
    model, _, scaler = scaled_job()
    first = torch.optim.SGD(model[0].parameters(), 0.1)
    scaler.unscale_(first)
    assert causes(clipcheck.audit(model, clip_grad_norm_, 0.1, scaler=scaler)) == ["clipped-before-unscale"]


def test_a_norm_far_below_epsilon_is_judged_under_a_scaler():
    model, optimizer, scaler = scaled_job()
    for parameter in model.parameters():
        parameter.grad.mul_(2.0**-40)
    assert clipcheck.audit(model, scaled_clip("unscales first", optimizer, scaler), 0.1, scaler=scaler).ok


def test_a_disabled_scaler_changes_nothing():
    assert clipcheck.audit(trained(), clip_grad_norm_, 0.1, scaler=torch.amp.GradScaler("cpu", enabled=False)).ok


def test_the_object_that_owns_a_clip_keeps_its_state():
    class Engine:
        def __init__(self):
            self.steps, self.history, self.total = 0, [1.0], torch.zeros(())

        def clip(self, parameters, max_norm, norm_type):
            norm = 2 * clip_grad_norm_(parameters, max_norm, norm_type)
            self.steps, self.last = self.steps + 1, norm
            self.history.append(norm)
            self.total += norm
            return norm

    engine = Engine()
    assert clipcheck.audit(trained(), engine.clip, 0.1).status == "fail"
    assert vars(engine) == vars(Engine())


def test_a_reference_needs_no_clip():
    model = trained()
    assert clipcheck.audit(model, reference=trained()).ok
    model[2].weight.grad.mul_(2)
    result = clipcheck.audit(model, reference=trained())
    assert (result.failed, causes(result), "only the gradients" in str(result)) == (
        ("synced",),
        ["gradient-factor"],
        True,
    )


@pytest.mark.parametrize("clip", [None, clip_grad_norm_])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda model, _: clip_grad_norm_(model.parameters(), 0.125), "The job's gradients are already clipped"),
        (lambda model, _: clip_grad_norm_(model.parameters(), 0.05), "The job's gradients are already clipped"),
        (lambda _, other: clip_grad_norm_(other.parameters(), 0.125), "reference's gradients are already clipped"),
        (lambda model, _: model[0].bias.grad.fill_(math.inf), "The job's gradients are not finite"),
        (lambda _, other: other[0].bias.grad.fill_(math.nan), "The reference's gradients are not finite"),
        (lambda *both: [each.zero_grad(set_to_none=False) for each in both], "All the gradients are zero"),
    ],
)
def test_a_comparison_that_cannot_tell_neither_passes_nor_accuses(clip, spoil, words):
    model, reference = trained(), trained()
    spoil(model, reference)
    result = clipcheck.audit(model, clip, 0.125, reference=reference)
    assert (result.status, words in result.diagnosis) == ("skip", True), str(result)


def test_a_wrong_gradient_shows_even_after_clipping():
    model = trained()
    model[2].bias.grad.mul_(2)
    clip_grad_norm_(model.parameters(), 0.1)
    result = clipcheck.audit(model, clip_grad_norm_, 0.1, reference=trained())
    assert "The gradients of `2.bias` are 2 times" in result.diagnosis


def test_autocast_needs_no_rtol():
    model = trained(autocast=True)
    result = clipcheck.audit(model, reference=trained())
    assert (result.ok, "computes in bf16" in str(result)) == (True, True), str(result)
    model[0].bias.grad.mul_(1.125)
    assert causes(clipcheck.audit(model, reference=trained())) == ["gradient-factor"]


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (2, "fail"), (0, "fail")])
def test_a_small_gradient_is_held_to_its_own_size_in_16_bits(factor, status):
    """The first weight's gradient is small, and the bias before a BatchNorm has none in theory."""

    def run(autocast):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Linear(16, 32, bias=False), nn.Linear(16, 32), nn.BatchNorm1d(32)])
        batch, target = torch.randn(64, 16), torch.randn(64, 32)
        with torch.autocast("cpu", enabled=autocast):
            output = model[0](batch) / 1024 + model[2](model[1](batch))
        (output.float() - target).square().mean().backward()
        return model

    model = run(autocast=True)
    model[0].weight.grad.mul_(factor)
    result = clipcheck.audit(model, reference=run(autocast=False))
    assert result.status == status, str(result)


@pytest.mark.parametrize(("miss", "hint"), [(0.01, "pass rtol=0.06"), (0.5, "dropout is off")])
def test_another_direction_than_the_reference_gets_a_hint(miss, hint):
    model = trained()
    grad = model[0].weight.grad
    noise = torch.randn(grad.shape, generator=torch.Generator().manual_seed(0))
    grad += noise * miss * grad.norm() / noise.norm()
    result = clipcheck.audit(model, reference=trained())
    assert (causes(result), hint in result.diagnosis) == (["unexplained"], True)


UNUSED = {
    "meta": lambda: nn.Parameter(torch.empty(3, device="meta")),
    "lazy": lambda: nn.LazyLinear(3),
    "sparse": lambda: nn.Parameter(torch.eye(3).to_sparse(), requires_grad=False),
    "integer": lambda: nn.Parameter(torch.ones(3, dtype=torch.int8), requires_grad=False),
}


@pytest.mark.parametrize("kind", UNUSED)
def test_any_parameter_may_be_without_a_gradient(kind):
    model, reference = trained(), trained()
    model.extra, reference.extra = UNUSED[kind](), UNUSED[kind]()
    results = [clipcheck.audit(model, clip, 0.1, reference=reference) for clip in (clip_grad_norm_, "control")]
    assert [result.status for result in results] == ["pass", "pass"]


@pytest.mark.parametrize("max_norm", [torch.tensor(0.1), torch.tensor(1e6), 1])
def test_max_norm_may_be_any_number(max_norm):
    assert clipcheck.audit(trained(), clip_grad_norm_, max_norm, timeout=math.inf).ok


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"max_norm": "0.1"}, "max_norm is '0.1'. Give a number"),
        ({"max_norm": torch.ones(2)}, "Give a number"),
        ({"max_norm": math.nan}, "Give a number"),
        ({"rtol": math.inf}, "to below 1"),
        ({"clip": "nope.mod:f"}, "nope"),
        ({"clip": None}, "Give a clip, a reference, or both"),
        ({"scaler": 65536.0}, "Give a torch.amp.GradScaler"),
        ({"scaler": torch.amp.GradScaler("cpu")}, "has not scaled a loss"),
        ({"facts": {"0.weight": clipcheck.Facts(split_over="tp")}}, "Give a DeviceMesh"),
        ({"model": nn.Linear(2, 2)}, "no parameter has a gradient"),
    ],
)
def test_a_bad_argument_is_named(arguments, words):
    with pytest.raises(ValueError, match=words):
        clipcheck.audit(**{"model": trained(), "clip": clip_grad_norm_, **arguments})


def test_every_parameter_has_its_figures(tmp_path):
    model = trained()
    reference = copy.deepcopy(model)
    for own, other in zip(model.parameters(), reference.parameters(), strict=True):
        other.grad = own.grad.clone()
    model[2].bias.grad.mul_(2)
    result = clipcheck.audit(model, clip_grad_norm_, 0.1, reference=reference)
    assert list(result.params) == ["2.bias", "0.weight", "0.bias", "2.weight"]
    for name, parameter in model.named_parameters():
        figures, factor = result.params[name], 2 if name == "2.bias" else 1
        got = figures.norm, figures.reference_factor, figures.reference_error
        assert got == pytest.approx((float(parameter.grad.norm()), factor, factor - 1))
    result.save(tmp_path)
    ((_, saved),) = reading.read([tmp_path])
    assert [(each.name, each.norm) for each in saved.params] == [
        (name, each.norm) for name, each in result.params.items()
    ]


def test_a_saved_audit_names_the_backend_that_torch_chose(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", VARIABLES["GLOO_SOCKET_IFNAME"])
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        clipcheck.audit(trained(), clip_grad_norm_, 0.1).save(tmp_path)
    finally:
        dist.destroy_process_group()
    ((run, _),) = reading.read([tmp_path])
    assert "gloo" in run.backend or "nccl" in run.backend


def test_saving_an_audit_again_replaces_it_and_keeps_the_others(tmp_path):
    file, factors = tmp_path / "results.jsonl", [2]

    def clip(parameters, max_norm, norm_type):
        return factors[0] * clip_grad_norm_(parameters, max_norm, norm_type)

    clipcheck.audit(trained(), clip, 0.1).save(tmp_path)
    clipcheck.audit(trained(), clip, 0.1).save(tmp_path, "other")
    clipcheck.audit(trained(), never_clips, 0.1).save(tmp_path)
    lines = [json.dumps(json.loads(line) | {"of a later version": 1}) for line in file.read_text().splitlines()]
    file.write_text("\n".join(lines) + "\n")
    factors[0] = 1
    clipcheck.audit(trained(), clip, 0.1).save(tmp_path)
    saved = [(each.impl, each.variant, each.status) for _, each in reading.read([file])]
    assert saved == [("clip", "other", "fail"), ("never_clips", "job", "fail"), ("clip", "job", "pass")]
    assert (file.read_text().splitlines()[:6], list(tmp_path.iterdir())) == (lines[3:], [file])


TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "LOCAL_WORLD_SIZE": "4", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
LAUNCHER = "-m torch.distributed.run --nproc-per-node 4"


@pytest.mark.parametrize(
    ("started", "environment", "command"),
    [
        ("train.py --name 'a b; $c'", {}, "train.py --name 'a b; $c'"),
        ("-W ignore -m pkg.train -x", {}, "-m pkg.train -x"),
        ("-u train.py -x", TORCHRUN, f"{LAUNCHER} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 train.py -x"),
        (
            "-u -m pkg.train",
            TORCHRUN | {"GROUP_WORLD_SIZE": "2"},
            f"{LAUNCHER} --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node0:29500 -m pkg.train",
        ),
    ],
)
def test_the_rerun_command_starts_the_job(monkeypatch, started, environment, command):
    monkeypatch.setattr(sys, "orig_argv", ["python", *shlex.split(started)])
    monkeypatch.setattr(os, "environ", environment)
    assert job_command() == f"{shlex.quote(sys.executable)} {command}"
