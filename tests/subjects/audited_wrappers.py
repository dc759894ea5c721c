"""Jobs that call `clipcheck.audit` under FSDP1, mixed precision and tensor parallelism. Each runs on four ranks."""

import math

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.utils import clip_grad_norm_

import clipcheck
from clipcheck.torch_private import local
from tests.subjects.audited import backward, mesh_of, network, state, summary

STRATEGIES = ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD"]


def fsdp1(strategy="FULL_SHARD", use_orig_params=True, model=None, **options):
    if strategy == "HYBRID_SHARD" and "process_group" not in options:
        options["device_mesh"] = mesh_of(across=2, within=2)
    return FSDP(
        network() if model is None else model,
        sharding_strategy=ShardingStrategy[strategy],
        auto_wrap_policy=ModuleWrapPolicy({nn.Linear}),
        use_orig_params=use_orig_params,
        device_id=torch.device("cpu"),
        **options,
    )


def sums_over_all_ranks(parameters, max_norm, norm_type):
    grads = [local(parameter.grad) for parameter in parameters if parameter.grad is not None]
    power = sum((grad.double().square().sum() for grad in grads), torch.zeros((), dtype=torch.float64))
    dist.all_reduce(power)
    for grad in grads:
        grad.mul_(min(1.0, max_norm / (float(power.sqrt()) + 1e-6)))
    return power.sqrt()


def on_fsdp1(strategy, use_orig_params):
    model, reference = backward(fsdp1(strategy, use_orig_params)), backward(network(), whole=True)
    before = state(model.parameters())
    results = {
        "own method": clipcheck.audit(model, model.clip_grad_norm_, 0.01, reference=reference),
        "stand-ins": clipcheck.audit(model, model.clip_grad_norm_, 100.0, math.inf),
        "control": clipcheck.audit(model.named_parameters(), "control", 0.01),
        "local": clipcheck.audit(model, clip_grad_norm_, 0.01),
        "all ranks": clipcheck.audit(model, sums_over_all_ranks, 0.01),
    }
    reference[1].bias.grad.mul_(2)
    results["no clip"] = clipcheck.audit(model, reference=reference)
    assert state(model.parameters()) == before
    assert sorted(results["own method"].params) == sorted(dict(reference.named_parameters()))
    return {name: summary(result) for name, result in results.items()}


def on_unusual_fsdp1(kind, use_orig_params):
    def convolutions():
        torch.manual_seed(0)
        return nn.Sequential(nn.Unflatten(2, (4, 2)), nn.Conv2d(3, 5, 2)).to(memory_format=torch.channels_last)

    build, options, clip = network, {}, None
    if kind == "channels last":
        build = convolutions
    elif kind == "groups":
        mesh = mesh_of(across=2, within=2)
        options = {"strategy": "HYBRID_SHARD", "process_group": (mesh.get_group(1), mesh.get_group(0))}
        clip = sums_over_all_ranks
    else:
        options["mixed_precision"] = MixedPrecision(torch.bfloat16, keep_low_precision_grads=kind == "bf16 gradients")
    model = backward(fsdp1(use_orig_params=use_orig_params, model=build(), **options))
    before, reference = state(model.parameters()), backward(build(), whole=True)
    result = clipcheck.audit(model, clip or model.clip_grad_norm_, 0.01, reference=reference)
    assert not clipcheck.audit(model, lambda *_: model.zero_grad(), 0.01)
    assert state(model.parameters()) == before
    return summary(result)


def train_fsdp1(use_orig_params, audited):
    """The third step overflows on one rank. Every other audit is not given the scaler."""
    model, scaler = fsdp1(use_orig_params=use_orig_params), ShardedGradScaler("cpu", growth_interval=2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def clip(parameters, max_norm, norm_type):
        scaler.unscale_(optimizer)
        return model.clip_grad_norm_(max_norm, norm_type)

    for step in range(4):
        batch = torch.randn(3, 8, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))
        overflow = math.inf if (step, dist.get_rank()) == (2, 1) else 1.0
        scaler.scale(model(batch).square().mean() * overflow).backward()
        if audited:
            right = clipcheck.audit(model, clip, 0.01, scaler=None if step % 2 else scaler)
            early = clipcheck.audit(model, model.clip_grad_norm_, 0.01, scaler=scaler)
            assert (right.ok, summary(early)[2]) == (True, ["clipped-before-unscale"]), f"{right}\n{early}"
        clip(None, 0.01, 2.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return [parameter.detach().numpy().tobytes() for parameter in model.parameters()], scaler.state_dict()


def fsdp1_norm_after(audited):
    """FSDP1 reduces the inf norm into a zero that it keeps, on the ranks that have no gradient."""
    whole = network()
    whole[1:].requires_grad_(False)
    model = backward(FSDP(whole, use_orig_params=True, device_id=torch.device("cpu")))
    if audited:
        clipcheck.audit(model, model.clip_grad_norm_, 100.0, math.inf)
    return float(model.clip_grad_norm_(100.0, math.inf))


def on_fsdp_and_tp(flaw, dtype, has_reference=True):
    """The LayerNorm is on `shard` alone, so only the mesh that this was cut from has the name `model`."""

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32), nn.Linear(32, 8))

    mesh, model, batch = mesh_of(shard=2, model=2), build(), torch.randn(2, 16, 8)
    parallelize_module(model, mesh["model"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    for module in (model[4], model):
        fully_shard(module, mesh=mesh["shard"], mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    if flaw == "factor":
        model[4].set_gradient_divide_factor(1.0)
        model[4].set_force_sum_reduction_for_comms(True)
    model(batch[mesh["shard"].get_local_rank()]).float().square().mean().backward()
    if flaw == "unsummed":
        model[3].weight.grad.to_local().mul_(0.25 + mesh["model"].get_local_rank() / 2)
    reference = build()
    reference(batch).square().mean().backward()
    return summary(clipcheck.audit(model, "control", 0.01, reference=reference if has_reference else None))


def on_part_of_the_ranks(has_names):
    mesh = mesh_of(copies=2, shard=2)["shard"]
    if not has_names:
        mesh = type(mesh).from_group(mesh.get_group(), "cpu", mesh_dim_names=("shard",))
    model = fully_shard(network(), mesh=mesh)
    model(torch.ones(8)).square().mean().backward()
    return summary(clipcheck.audit(model, sums_over_all_ranks, 0.01))


def on_undeclared_shards_that_overflow():
    torch.manual_seed(dist.get_rank())
    model = nn.Linear(4, 4, bias=False)
    model.weight.grad = torch.full((4, 4), math.nan)
    return summary(clipcheck.audit(model, sums_over_all_ranks))
