"""Adapts Megatron's optimizer step, which drops duplicates, takes the norm over a process group, and clips.

Megatron holds plain shards. Flags on a parameter tell its filter about tensor parallelism and tied weights.
Data-parallel replicas are left out by the choice of group, so weights that are split over different axes go
to different optimizers of a chain, as Megatron's experts do.

The suite's parameters come from no layer of Megatron's, so their flags are derived from their placements. In an
audit the flags are the job's own.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import ChainedOptimizer, FP32Optimizer, OptimizerConfig
from megatron.core.optimizer.clip_grads import get_grad_norm_fp32
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from clipcheck.adapters.control import gradient_or_weight, local
from clipcheck.adapters.split_axes import FIXED_GROUPS, axes_of, axis_sizes, coordinates_on, own_stage, split_axes
from clipcheck.api import Case, Clipper, Context
from clipcheck.capture.frameworks import megatron

clip_grad_by_total_norm_fp32 = megatron.CLIP.load()
_FLAGS = ("tensor_model_parallel", "shared", "allreduce")
"""These decide whether a rank counts a parameter, and in which optimizer."""
_DENSE_AXES = frozenset({"tp"})
_EXPERT_AXES = frozenset({"ep", "etp", "tp"})
_DATA_AXES = ("fsdp_cp", "fsdp", "cp")


@functools.cache
def _group(mesh: DeviceMesh | None, axes: frozenset[str], pp_mesh: DeviceMesh | None) -> ProcessGroup:
    """Return the group of ranks that differ from this one only along `axes`, and along the pipeline if it is given."""
    rank, world = dist.get_rank(), dist.get_world_size()
    table = torch.zeros(world, 2, dtype=torch.int64)
    table[rank] = torch.tensor([_first_rank(mesh, axes), rank if pp_mesh is None else int(pp_mesh.mesh.min())])
    table = table.to("cuda" if "nccl" in dist.get_backend() else "cpu")
    dist.all_reduce(table)
    members = [{member} for member in range(world)]
    for row, firsts in enumerate(table.tolist()):
        joined = members[row].union(*(members[first] for first in firsts))
        for member in joined:
            members[member] = joined
    groups = [sorted(ranks) for member, ranks in enumerate(members) if member == min(ranks)]
    return dist.new_subgroups_by_enumeration(groups)[0]


def _first_rank(mesh: DeviceMesh | None, axes: frozenset[str]) -> int:
    """Return the lowest rank that differs from this one only along some axes of a mesh."""
    if mesh is None or axes.isdisjoint(axes_of(mesh)):
        return dist.get_rank()
    along = [slice(None) if axis in axes else index for axis, index in coordinates_on(mesh).items()]
    return int(mesh.mesh[tuple(along)].min())


def _flagged_shard(parameter: Tensor, context: Context) -> Tensor:
    """Return a stand-in for the weight, which shares the memory of its local gradient."""
    shard: Any = torch.zeros_like(local(gradient_or_weight(parameter)))
    shard.grad = None if parameter.grad is None else local(parameter.grad)
    if context.audited:
        vars(shard).update({flag: getattr(parameter, flag) for flag in _FLAGS if hasattr(parameter, flag)})
        return shard
    facts = context.facts[parameter]
    shard.tensor_model_parallel = facts.expert or "tp" in split_axes(parameter, facts)
    shard.shared = own_stage(context) in facts.tied[1:]
    shard.allreduce = not facts.expert
    return shard


def _optimizers(parameters: Iterable[Tensor], config: OptimizerConfig, context: Context) -> list[FP32Optimizer]:
    """Return the same optimizers in the same order on every rank, whichever weights it holds, the usual one first."""
    dense_data = frozenset([axis for axis in _DATA_AXES if axis in axes_of(context.mesh)][:1])
    kinds = [(False, _DENSE_AXES | dense_data), (False, _DENSE_AXES)]
    if context.expert_mesh is not None or context.audited:  # an audited stage may have no experts where another has
        kinds += [(True, _EXPERT_AXES | {"efsdp"}), (True, _EXPERT_AXES)]
    shards: dict[tuple[bool, frozenset[str]], list[Tensor]] = {kind: [] for kind in kinds}
    for parameter in (given for given in parameters if given.requires_grad):
        facts, shard = context.facts[parameter], _flagged_shard(parameter, context)
        split = split_axes(parameter, facts)
        if unknown := split - _EXPERT_AXES - dense_data - {"efsdp"}:
            raise ValueError(
                f"{facts.name} is split over `{min(unknown)}`, for which the megatron adapter has no process group. "
                "Pass mesh= with the axes tp and fsdp, and name the experts' axes ep, etp and efsdp."
            )
        if megatron.is_expert(shard):
            shards[True, _EXPERT_AXES | (split & {"efsdp"})].append(shard)
        else:
            shards[False, _DENSE_AXES | (split & dense_data)].append(shard)

    optimizers = []
    for (expert, axes), held in shards.items():
        mesh = context.expert_mesh if expert and context.expert_mesh is not None else context.mesh
        optimizer = FP32Optimizer(torch.optim.SGD([{"params": held}], lr=0.0), config, None)
        optimizer.grad_stats_parallel_group = _group(mesh, axes, context.pp_mesh)
        optimizer.tp_group = _group(context.mesh, _DENSE_AXES, None)
        optimizers.append(optimizer)
    return optimizers


def _needs_several_groups(case: Case) -> bool:
    """Return whether some weights are split over other ranks than the rest, apart from tensor parallelism."""
    if "fsdp-replicated" in case.features or ("cp-replicated" in case.features and "fsdp" not in case.layout):
        return True
    size = axis_sizes(case.layout)
    shards_alike = "fsdp" in case.layout and size["fsdp"] * size["cp"] * size["tp"] % size["ep"] == 0
    return "experts" in case.features and (not shards_alike or "cp-replicated" in case.features)


class Megatron(Clipper):
    """Clips with Megatron Core."""

    package = "megatron-core"
    limits = {
        "partial": "it cannot be told that a gradient is a term of a sum: finalize_model_grads adds those first",
        "complex": "the clip asserts fp32",
        "cpu-offload": "the clip asserts that the gradients are on the GPU",
        "frozen-with-gradient": "its optimizers are built only from the parameters that require a gradient",
        **FIXED_GROUPS,
    }

    def unsupported(self, case: Case) -> str | None:
        """Also refuse the dtypes that it rejects, and what only one of its step and its functions can be told."""
        if case.dtypes != {"fp32"}:
            return "the clip asserts fp32, except under the precision-aware optimizer, which needs Transformer Engine"
        if case.norm_type == 2 and "zero-max-norm" in case.features:
            return "the step turns clipping off, on purpose, unless clip_grad is above 0"
        if case.norm_type not in (2, math.inf) and _needs_several_groups(case):
            return "weights that are split over different groups need chained optimizers, which take no norm type"
        return super().unsupported(case)

    @torch.no_grad()
    def clip(self, parameters: Iterable[Tensor], max_norm: Any, norm_type: Any, context: Context) -> Any:
        """Step optimizers whose learning rate is zero, so that they only clip, and return the norm."""
        optimizers = _optimizers(parameters, OptimizerConfig(clip_grad=max_norm), context)
        if norm_type == 2:
            return ChainedOptimizer(optimizers).step()[1]
        # The step has no norm_type. These are the calls that it makes. Copies do not change a maximum, so the
        # inf norm can be taken over the whole world, as the distributed optimizer's is.
        group = dist.group.WORLD if float(norm_type) == math.inf else optimizers[0].get_grad_stats_parallel_group()
        grads = [grad for optimizer in optimizers for grad in optimizer.get_main_grads_for_grad_norm()]
        norm = get_grad_norm_fp32(grads, norm_type, group)
        for optimizer in optimizers:
            if held := optimizer.get_parameters():
                clip_grad_by_total_norm_fp32(held, max_norm, norm)
        return norm
