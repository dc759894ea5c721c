"""Adapts nanotron's `clip_grad_norm`, without its fp32 gradient accumulator.

nanotron holds plain shards, and sums over the ranks of one replica of the model. It calls a weight tied if several of
those ranks hold the same elements, whether they are pipeline stages or tensor-parallel ranks.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from nanotron.parallel.parameters import NanotronParameter
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from clipcheck.adapters.control import gradient_or_weight, local
from clipcheck.adapters.split_axes import FIXED_GROUPS, axes_of, coordinates_on, own_stage, split_axes
from clipcheck.api import Clipper, Context
from clipcheck.capture.frameworks import nanotron

clip_grad_norm = nanotron.CLIP.load()


def _ranks(context: Context, mesh: DeviceMesh | None, fixed: dict[str, int], stages: Iterable[int]) -> tuple[int, ...]:
    """Return the ranks of some stages that have the given coordinates on a stage's mesh."""
    here = [dist.get_rank()]
    if mesh is not None:
        here = mesh.mesh[tuple(fixed.get(axis, slice(None)) for axis in axes_of(mesh))].flatten().tolist()
    peers = [dist.get_rank()] if context.pp_mesh is None else context.pp_mesh.mesh.tolist()
    return tuple(sorted(rank + peers[stage] - dist.get_rank() for stage in stages for rank in here))


def _replicas(context: Context) -> tuple[tuple[int, ...], ...]:
    """Return the ranks of each replica of the model. Experts may be split over `ddp`, so with them there is one."""
    stages = range(context.layout.get("pp", 1))
    if "ddp" not in axes_of(context.mesh) or context.expert_mesh is not None:
        return (_ranks(context, context.mesh, {}, stages),)
    return tuple(_ranks(context, context.mesh, {"ddp": index}, stages) for index in range(context.layout["ddp"]))


@functools.cache
def _own_group(replicas: tuple[tuple[int, ...], ...]) -> ProcessGroup:
    return dist.new_subgroups_by_enumeration([list(ranks) for ranks in replicas])[0]


def _marked_shard(parameter: Tensor, replica: Iterable[int], context: Context) -> NanotronParameter:
    """Return a stand-in for the weight, which shares the memory of its local gradient."""
    shard = NanotronParameter(torch.zeros_like(local(gradient_or_weight(parameter))))
    shard.grad = None if parameter.grad is None else local(parameter.grad)
    facts = context.facts[parameter]
    mesh = context.expert_mesh if facts.expert else context.mesh
    place = {} if mesh is None else {axis: coordinates_on(mesh)[axis] for axis in split_axes(parameter, facts)}
    stages = facts.tied or (own_stage(context),)
    holders = tuple(rank for rank in _ranks(context, mesh, place, stages) if rank in replica)
    if len(holders) > 1:
        shard.mark_as_tied(facts.name, holders, reduce_op=None, root_module=nn.Module())
    return shard


class Nanotron(Clipper):
    """Clips with nanotron."""

    package = "nanotron"
    limits = {
        "partial": "it cannot be told that a gradient is a term of a sum: sync_tied_weights_gradients adds those first",
        "frozen-with-gradient": "it asserts that every parameter requires a gradient",
        **FIXED_GROUPS,
    }

    @torch.no_grad()
    def clip(self, parameters: Iterable[Tensor], max_norm: Any, norm_type: Any, context: Context) -> Any:
        """Pass the trainable parameters, as nanotron's trainer does, and return the norm."""
        group = _own_group(_replicas(context))
        replica = dist.get_process_group_ranks(group)
        named = [(context.facts[p].name, _marked_shard(p, replica, context)) for p in parameters if p.requires_grad]
        return clip_grad_norm(group, named, max_norm, grad_accumulator=None, norm_type=norm_type)
