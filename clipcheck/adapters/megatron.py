"""Adapts Megatron's optimizer step, which drops duplicates, takes the norm over a process group, and clips.

Megatron holds plain shards. Flags on a parameter tell its filter about tensor parallelism and tied weights.
Data-parallel replicas are left out by the choice of group, so weights that are split over different axes go
to different optimizers of a chain, as Megatron's experts do.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import ChainedOptimizer, FP32Optimizer, OptimizerConfig
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32, get_grad_norm_fp32
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from clipcheck.adapters.control import local
from clipcheck.adapters.cuda_on_cpu import cuda_on_cpu
from clipcheck.api import Case, Clipper, Context, Facts


class _CudaTypeNames(TorchFunctionMode):
    """The clip asserts that `grad.type()` is "torch.cuda.FloatTensor"."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is Tensor.type and isinstance(result, str) and args[0].is_cpu:
            return result.replace("torch.", "torch.cuda.")
        return result


def _axes(mesh: DeviceMesh | None) -> tuple[str, ...]:
    return () if mesh is None else mesh.mesh_dim_names or ()


@functools.cache
def _group(mesh: DeviceMesh | None, axes: frozenset[str], stage: int | None = None) -> ProcessGroup:
    """Return the group of ranks that differ from this one only along `axes`, in one stage or in all."""
    place = (stage or 0, *(mesh.get_local_rank(axis) for axis in _axes(mesh) if mesh is not None and axis not in axes))
    table = torch.zeros(dist.get_world_size(), len(place), dtype=torch.int64)
    table[dist.get_rank()] = torch.tensor(place)
    table = table.to("cuda" if "nccl" in dist.get_backend() else "cpu")
    dist.all_reduce(table)
    places = list(map(tuple, table.tolist()))
    members = [[rank for rank, other in enumerate(places) if other == each] for each in dict.fromkeys(places)]
    return dist.new_subgroups_by_enumeration(members)[0]


def _split_axes(parameter: Tensor, facts: Facts) -> frozenset[str]:
    if not isinstance(parameter, DTensor):
        return frozenset(_axes(facts.split_over))
    pairs = zip(_axes(parameter.device_mesh), parameter.placements, strict=True)
    return frozenset(axis for axis, placement in pairs if not placement.is_replicate())


def _flagged_shard(parameter: Tensor, facts: Facts, stage: int) -> Tensor:
    """Return a stand-in for the weight, which shares the memory of its local gradient."""
    shard: Any = torch.zeros_like(local(parameter))
    shard.grad = None if parameter.grad is None else local(parameter.grad)
    shard.tensor_model_parallel = facts.expert or "tp" in _split_axes(parameter, facts)
    shard.shared = stage in facts.tied[1:]
    return shard


def _optimizers(parameters: Iterable[Tensor], config: OptimizerConfig, context: Context) -> list[FP32Optimizer]:
    """Return the same optimizers in the same order on every rank, whichever weights it holds, the usual one first."""
    stage = 0 if context.pp_mesh is None else context.pp_mesh.get_local_rank()
    data_axis = [axis for axis in ("fsdp_cp", "fsdp", "cp") if axis in _axes(context.mesh)][:1]
    kinds = [(False, {"tp", *data_axis}), (False, {"tp"})]
    if context.expert_mesh is not None:
        kinds += [(True, {"ep", *{"efsdp"}.intersection(_axes(context.expert_mesh))}), (True, {"ep"})]
    shards: dict[tuple[bool, frozenset[str]], list[Tensor]] = {(expert, frozenset(axes)): [] for expert, axes in kinds}
    for parameter in parameters:
        facts = context.facts[parameter]
        if parameter.requires_grad:
            axes = _split_axes(parameter, facts) | {"ep" if facts.expert else "tp"}
            shards[facts.expert, axes].append(_flagged_shard(parameter, facts, stage))

    optimizers = []
    for (expert, axes), held in shards.items():
        optimizer = FP32Optimizer(torch.optim.SGD([{"params": held}], lr=0.0), config, None)
        optimizer.grad_stats_parallel_group = _group(context.expert_mesh if expert else context.mesh, axes)
        optimizer.tp_group = _group(context.mesh, frozenset({"tp"}), stage)
        optimizers.append(optimizer)
    return optimizers


def _needs_several_groups(case: Case) -> bool:
    """Return whether some weights are split over other ranks than the rest, apart from tensor parallelism."""
    if "fsdp-replicated" in case.features or ("cp-replicated" in case.features and "fsdp" not in case.layout):
        return True
    size = {"fsdp": 1, "cp": 1, "tp": 1, "ep": 1, **case.layout}
    shards_alike = "fsdp" in case.layout and size["fsdp"] * size["cp"] * size["tp"] % size["ep"] == 0
    return "experts" in case.features and (not shards_alike or "cp-replicated" in case.features)


class Megatron(Clipper):
    """Clips with Megatron Core."""

    package = "megatron-core"
    shim = 'without a GPU, "cuda" means the CPU, and Tensor.type() gives the CUDA name of a CPU tensor\'s type'
    limits = {"partial": "it cannot be told that a gradient is a term of a sum: finalize_model_grads adds those first"}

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
        with cuda_on_cpu(context.device), _CudaTypeNames():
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
