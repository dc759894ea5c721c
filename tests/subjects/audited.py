"""Jobs that call `clipcheck.audit`. Each runs on every rank."""

import copy
import functools
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate

import clipcheck
from clipcheck.fixtures import meshes
from clipcheck.fixtures.observing import local
from clipcheck.fixtures.planted.job import call_arguments
from clipcheck.fixtures.planted.rank import Stage
from tests.subjects.right import gathering


def summary(result):
    return result.status, result.failed, result._result.cause, str(result)


def planted(impl, case, given):
    stage = Stage(case, "cpu", given.present)
    stage.plant(given, in_place=False)
    facts = stage.facts()
    context = meshes.context(case.layout, stage.plan.arrangement, "cpu", facts)
    named = [(each.name, parameter) for parameter, each in facts.items()]
    before = state(stage.parameters)
    arguments = call_arguments(case, given.max_norm)
    result = clipcheck.audit(named, impl, *arguments, context.pp_mesh, facts=facts, mesh=context.mesh)
    assert state(stage.parameters) == before
    return summary(result)


def state(parameters):
    def bits(tensor):
        if tensor is None:
            return None
        own = local(tensor).detach()
        return id(tensor), own.data_ptr(), getattr(tensor, "placements", None), own.double().numpy().tobytes()

    randomness = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    return [(bits(parameter), bits(parameter.grad)) for parameter in parameters], randomness


@functools.cache
def mesh_of(**axes):
    return init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def network(dropout=0.0):
    torch.manual_seed(0)
    # 300 × 500 spans several of the stretches that gradients are read in.
    return nn.Sequential(nn.Linear(8, 300), nn.LayerNorm(300), nn.Dropout(dropout), nn.Linear(300, 500))


def backward(model, whole=False, step=0):
    batch = torch.randn(4, 3, 8, generator=torch.Generator().manual_seed(step))
    model(batch if whole else batch.chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
    return model


def hsdp(dropout=0.0):
    return fully_shard(network(dropout), mesh=mesh_of(ddp=2, fsdp=2))


def on_hsdp(clip, **options):
    model = backward(hsdp())
    before = state(model.parameters())
    result = clipcheck.audit(model, clip, **{"max_norm": 0.01, **options})
    assert state(model.parameters()) == before
    return summary(result)


def vandal(parameters, max_norm, norm_type):
    torch.rand(3), random.random(), np.random.rand()
    first, second, third, *_ = parameters
    with torch.no_grad():
        first.mul_(2)
        first.grad.zero_()
        second.grad = None
        third.grad = third.grad * 3
    raise KeyError("no <b>luck</b>")


def misses_one_element(parameters, max_norm, norm_type):
    flat = parameters[-2].grad.to_local().view(-1)
    kept = flat[70_001].item()
    norm = gathering(parameters, max_norm, norm_type)
    flat[70_001] = kept
    return norm


def raises_on_rank_1(parameters, max_norm, norm_type):
    if dist.get_rank() == 1:
        raise KeyError("alone")
    return gathering(parameters, max_norm, norm_type)


def strands_its_peers():
    try:
        clipcheck.audit(backward(hsdp()), raises_on_rank_1, timeout=0.5)
    except RuntimeError as error:
        sys.exit(str(error))


def train(audited):
    model = hsdp(dropout=0.3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(10):
        backward(model, step=step)
        if audited:
            clip = (gathering, "fault:summed-over-replicas", vandal)[step % 3]
            assert clipcheck.audit(model, clip, 0.01).ok == (clip is gathering)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.to_local().detach().numpy().tobytes() for parameter in model.parameters()]


def against_reference(flaw):
    model, reference = backward(hsdp()), backward(network(), whole=True)
    if flaw == "factor":
        model[3].weight.grad.mul_(2)
    if flaw == "noise":
        model[3].weight.grad.to_local().copy_(model[3].weight.grad.to_local().bfloat16())
    if flaw == "unsummed":
        model[1].weight.grad.to_local().mul_(0.5 + dist.get_rank() // 2)
    return summary(clipcheck.audit(model, "control", 0.01, reference=reference))


def on_plain_tensors(kind):
    model, options = network(), {}
    if kind in ("ddp", "rounding"):
        model = nn.parallel.DistributedDataParallel(model)
    backward(model)
    if kind == "rounding":
        model.module[0].weight.grad.mul_(1 + dist.get_rank() * 2**-22)
    if kind in ("ddp", "unsynchronised"):
        options["reference"] = backward(network(), whole=True)
    if kind == "declared":
        options["facts"] = {name: clipcheck.Facts(split_over=mesh_of(tp=4)) for name, _ in model.named_parameters()}
    return summary(clipcheck.audit(model, "control", 0.01, **options))


def on_a_pipeline(clip, knows):
    """Both stages name their parameters alike, and each has two parts."""
    mesh = mesh_of(pp=2, dp=2)
    torch.manual_seed(mesh["pp"].get_local_rank())
    parts = [nn.Linear(3, 3), nn.Linear(3, 3)]
    for part in parts:
        for name, weight in copy.copy(dict(part.named_parameters())).items():
            setattr(part, name, nn.Parameter(DTensor.from_local(weight.detach(), mesh["dp"], [Replicate()])))
            getattr(part, name).grad = getattr(part, name).detach().clone()
    return summary(clipcheck.audit(parts, clip, 0.1, pp_mesh=mesh["pp"] if knows else None))


def with_bad_input(kind):
    model = hsdp() if kind == "no gradients" else backward(hsdp())
    arguments = {
        "model": {"model": 3},
        "signature": {"clip": lambda: 1},
        "name": {"clip": "contrl"},
        "one rank": {"max_norm": -1 if dist.get_rank() == 2 else 1},
        "differs": {"max_norm": 1 + dist.get_rank()},
        "facts": {"facts": {"0.weihgt": clipcheck.Facts()}},
        "reference": {"reference": network()},
        "itself": {"reference": model},
    }
    try:
        clipcheck.audit(**{"model": model, "clip": gathering, **arguments.get(kind, {})})
    except ValueError as error:
        return str(error)


def saves(path):
    model = backward(hsdp())
    clipcheck.audit(model, "control", 0.01).save(path, "step 1")
    clipcheck.audit(model, "fault:summed-over-replicas", 0.01).save(path, "step 2")


def beside_groups_that_count_nothing(device):
    """torchtitan gives some axes of its meshes the "fake" backend."""
    import torch.testing._internal.distributed.fake_pg  # registers it

    dist.new_group(backend="fake")
    mesh = DeviceMesh.from_group(dist.new_group(backend="cpu:gloo" if device == "cpu" else None), device)
    torch.manual_seed(0)
    model = fully_shard(nn.Linear(4, 4).to(device), mesh=mesh)
    model(torch.ones(2, 4, device=device)).sum().backward()
    result = clipcheck.audit(model, gathering)
    return result.status, result._result.collectives
