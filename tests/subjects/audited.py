"""Jobs that call `clipcheck.audit`. Each runs on every rank."""

import functools
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate

import clipcheck
from clipcheck.fixtures import meshes
from clipcheck.fixtures.planted.job import call_arguments
from clipcheck.fixtures.planted.stage import PlantedStage
from clipcheck.torch_private import local
from tests.subjects.right import gathering


def summary(result):
    return result.status, result.failed, [cause.kind for cause in result._result.causes], str(result)


def planted(impl, case, given):
    stage = PlantedStage(case, "cpu", given.gradients)
    stage.plant(given, in_place=False)
    facts = stage.facts()
    context = meshes.context(case.layout, case.arrangement, "cpu", facts)
    named = [(each.name, parameter) for parameter, each in facts.items()]
    before = state(stage.parameters)
    arguments = call_arguments(case, given)
    result = clipcheck.audit(named, impl, *arguments, context.pp_mesh, facts=facts, mesh=context.mesh)
    assert state(stage.parameters) == before
    return summary(result)


def state(parameters):
    def bits(tensor):
        if tensor is None:
            return None
        own = local(tensor).detach()
        view = own.data_ptr(), own.dtype, own.stride(), getattr(tensor, "placements", None)
        return id(tensor), view, own.cpu().double().numpy().tobytes()

    randomness = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    return [(bits(parameter), bits(parameter.grad)) for parameter in parameters], randomness


@functools.cache
def mesh_of(**axes):
    return init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def network(dropout=0.0):
    torch.manual_seed(0)
    # 300 × 500 spans more than one of the chunks that gradients are read in.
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


HARMS = {
    "one bit of a weight": lambda model: model[3].weight.data.view(torch.int32)[-1, -1].bitwise_xor_(1),
    "the sign of a zero weight": lambda model: model[1].bias.data.neg_(),
    "a weight's memory": lambda model: setattr(model[3].weight, "data", model[3].weight.data.mul_(2).clone()),
    "a parameter's dtype": lambda model: model[3].bfloat16(),
    "a gradient's shape": lambda model: model[3].weight.grad.t_(),
    "a lost gradient": lambda model: setattr(model[3].weight, "grad", None),
    "a new gradient": lambda model: setattr(model[1].bias, "grad", torch.zeros(300)),
}


def misses_one_element(parameters, max_norm, norm_type):
    flat = parameters[-2].grad.to_local().view(-1)
    kept = flat[70_001].item()
    norm = gathering(parameters, max_norm, norm_type)
    flat[70_001] = kept
    return norm


def strands_its_peers(in_a_probe):
    def clip(parameters, max_norm, norm_type):
        is_probe = max_norm > 1
        if dist.get_rank() == 1 and is_probe == in_a_probe:
            raise KeyError("alone")
        return 2 * gathering(parameters, max_norm, norm_type)

    try:
        clipcheck.audit(backward(hsdp()), clip, timeout=0.5)
    except RuntimeError as error:
        sys.exit(str(error))


def on_partial(flaw):
    mesh, generator = mesh_of(tp=4), torch.Generator().manual_seed(dist.get_rank())
    weight = nn.Parameter(DTensor.from_local(torch.ones(300, 500), mesh, [Replicate()]))
    weight.grad = DTensor.from_local(torch.randn(300, 500, generator=generator), mesh, [Partial()])

    def clip(parameters, max_norm, norm_type):
        norm, term = weight.grad.full_tensor().double().norm(), weight.grad.to_local()
        term.mul_(max_norm / (norm + 1e-6))
        if dist.get_rank() == 1 and flaw == "element":
            term.view(-1)[140_000] += 1
        if dist.get_rank() == 1 and flaw == "vanishes":
            weight.grad = None
        return norm

    before = state([weight])
    result = clipcheck.audit([weight], clip)
    assert state([weight]) == before
    return summary(result)


def on_a_device(device):
    model = fully_shard(network().to(device), mesh=init_device_mesh(device, (2,)))
    reference, batch = network(), torch.ones(8)
    model(batch.to(device)).square().sum().backward()
    reference(batch).square().sum().backward()
    before = state(model.parameters())
    results = [clipcheck.audit(model, clip, reference=reference) for clip in (gathering, misses_one_element)]
    assert state(model.parameters()) == before
    return list(map(summary, results))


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


def against_reference(flaw, clip="control"):
    model, reference = backward(hsdp()), backward(network(), whole=True)
    if flaw == "factor":
        model[3].weight.grad.mul_(2)
    if flaw == "noise":
        model[3].weight.grad.to_local().copy_(model[3].weight.grad.to_local().bfloat16())
    if flaw == "unsummed":
        model[1].weight.grad.to_local().mul_(0.5 + dist.get_rank() // 2)
    return summary(clipcheck.audit(model, clip, 0.01, reference=reference))


def on_plain_tensors(kind):
    model, options = network(), {}
    if kind in ("ddp", "rounding"):
        model = nn.parallel.DistributedDataParallel(model)
    backward(model)
    if kind == "rounding":
        model.module[0].weight.grad.mul_(1 + dist.get_rank() * 2**-22)
    if kind in ("ddp", "unsynchronised", "declared, with a reference"):
        options["reference"] = backward(network(), whole=True)
    if kind in ("declared", "declared, with a reference"):
        options["facts"] = {name: clipcheck.Facts(split_over=mesh_of(tp=4)) for name, _ in model.named_parameters()}
    return summary(clipcheck.audit(model, "control", 0.01, **options))


def on_a_pipeline(clip, knows):
    """Both stages name their parameters alike, and each has two parts."""
    mesh = mesh_of(pp=2, dp=2)
    torch.manual_seed(mesh["pp"].get_local_rank())
    parts = [nn.Linear(3, 3), nn.Linear(3, 3)]
    for part in parts:
        for name, weight in list(part.named_parameters()):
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
