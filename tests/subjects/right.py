"""Right clip functions in styles other than control's. None of them may ever be accused."""

import math

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate


def _local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _wide(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _wholes(parameters):
    grads = [p.grad for p in parameters if p.grad is not None]
    return [g.full_tensor() if isinstance(g, DTensor) else g for g in grads]


def _over_stages(norm, p, pp_mesh):
    if pp_mesh is None:
        return norm
    own = norm.to(pp_mesh.device_type, torch.float64)
    norms = [torch.zeros_like(own) for _ in range(pp_mesh.size())]
    dist.all_gather(norms, own, group=pp_mesh.get_group())
    return torch.linalg.vector_norm(torch.stack(norms), p)


@torch.no_grad()
def gathering(parameters, max_norm, norm_type, pp_mesh=None):
    """Gathers everything, and lets torch take the norm in the gradients' own dtype."""
    parameters = list(parameters)
    norm = torch.nn.utils.get_total_norm(_wholes(parameters), norm_type)
    norm = _over_stages(norm, float(norm_type), pp_mesh)
    coefficient = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for parameter in parameters:
        if parameter.grad is not None:
            _local(parameter.grad).mul_(coefficient)
    return norm


@torch.no_grad()
def dividing(parameters, max_norm, norm_type, pp_mesh=None):
    """Divides, only when above the threshold, into new tensors. Reduces Partial. Returns a Python float."""
    parameters, p = list(parameters), float(norm_type)
    for parameter in parameters:
        if isinstance(grad := parameter.grad, DTensor):
            parameter.grad = grad.redistribute(
                placements=[Replicate() if x.is_partial() else x for x in grad.placements]
            )
    flat = torch.cat([torch.zeros(1).double(), *(_wide(g).abs().flatten() for g in _wholes(parameters))])
    norm = float(_over_stages(torch.linalg.vector_norm(flat, p), p, pp_mesh))
    if norm > max_norm:
        divisor = (norm + 1e-6) / max_norm if max_norm else math.inf
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
                values = _local(parameter.grad)
                (torch.view_as_real(values) if values.is_complex() else values).div_(divisor)
    return norm


@torch.no_grad()
def rescaling(parameters, max_norm, norm_type, pp_mesh=None):
    """Guards against overflow by dividing each gradient by its largest element. Adds one tensor at a time."""
    parameters, p = list(parameters), float(norm_type)
    norms = [torch.zeros(())]
    for whole in (g.to(torch.promote_types(g.dtype, torch.float32)) for g in _wholes(parameters) if g.numel()):
        peak = whole.abs().max()
        norms.append(peak if math.isinf(p) or peak == 0 else peak * (whole / peak).abs().pow(p).sum().pow(1 / p))
    norm = (
        torch.stack(norms).max()
        if math.isinf(p)
        else sum(n.to(torch.stack(norms).dtype) ** p for n in norms) ** (1 / p)
    )
    norm = _over_stages(norm, p, pp_mesh)
    for parameter in parameters:
        if parameter.grad is not None:
            _local(parameter.grad).mul_(min(1.0, max_norm * (1 / (norm.item() + 1e-6))))
    return norm.reshape(1)


def _shard_groups(grad):
    if not isinstance(grad, DTensor):
        return ()
    return tuple(grad.device_mesh.get_group(axis) for axis, x in enumerate(grad.placements) if not x.is_replicate())


@torch.no_grad()
def flattening(parameters, max_norm, norm_type, pp_mesh=None):
    """Joins the shards that share their groups into one flat fp32 tensor, and exchanges norms, never their powers."""
    grads, p = [parameter.grad for parameter in parameters if parameter.grad is not None], float(norm_type)
    buckets = {}
    for grad in grads:
        if isinstance(grad, DTensor):
            grad = grad.redistribute(placements=[Replicate() if x.is_partial() else x for x in grad.placements])
        sizes = _local(grad).to(torch.promote_types(grad.dtype, torch.float32)).abs().flatten()
        buckets.setdefault(_shard_groups(grad), [sizes.new_zeros(1)]).append(sizes)
    norms = [torch.zeros((), dtype=torch.float64)]
    for groups, shards in buckets.items():
        norm = torch.linalg.vector_norm(torch.cat(shards), p)
        for group in groups:
            every = norm.new_empty(group.size())
            dist.all_gather_into_tensor(every, norm.reshape(1), group)
            norm = torch.linalg.vector_norm(every, p)
        norms.append(norm.double().cpu())
    norm = _over_stages(torch.linalg.vector_norm(torch.stack(norms), p), p, pp_mesh)
    if grads:
        torch._foreach_mul_([_local(grad) for grad in grads], min(1.0, max_norm / (norm.item() + 1e-6)))
    return norm
