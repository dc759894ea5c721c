"""Adapts DeepSpeed's `runtime.utils.clip_grad_norm_`, given flagged plain shards and a model-parallel unit (mpu).

Axes that only replicate make up the data-parallel group. All the others make up the model-parallel group.
In an audit the flags are the job's own, and so is the mpu if the job has registered one.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import groups
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from clipcheck.adapters.split_axes import FIXED_GROUPS, axis_sizes
from clipcheck.api import Case, Clipper, Context
from clipcheck.capture.frameworks.deepspeed import CLIP

clip_grad_norm_ = CLIP.load()
NO_SHARED_MEMORY_OP = "the shared-memory all-reduce op, which only inference calls, is not compiled"
_FLAGS = ("model_parallel", "tensor_model_parallel")
"""Either one says that every rank of the model-parallel group counts the parameter."""


def join_deepspeed() -> None:
    """Let DeepSpeed adopt the running process group. On the CPU it would first compile an op that no clip uses."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist.get_backend())


class ModelParallelUnit:
    """Answers DeepSpeed's questions from a mesh with the axes "data" and "model"."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        """Return the ranks that hold copies of this rank's shards."""
        return self._mesh.get_group("data")

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        """Return the ranks that hold one whole model between them."""
        return self._mesh.get_group("model")

    def get_model_parallel_rank(self) -> int:
        """Return this rank's place in its model-parallel group."""
        return self._mesh.get_local_rank("model")


@functools.cache
def _unit(device: str, stage: DeviceMesh | None, pp_mesh: DeviceMesh | None) -> ModelParallelUnit:
    join_deepspeed()
    names = (stage.mesh_dim_names or ()) if stage else ()
    copies = ("dp", "ddp", "cp_ddp", "cp") if "fsdp" in names else ("dp", "ddp", "cp_ddp")
    data = [axis for axis, name in enumerate(names, 1) if name in copies]
    if pp_mesh is None:
        data.insert(0, 0)  # ranks outside the mesh hold copies
    ranks = torch.arange(dist.get_world_size()).view(-1, *(stage.shape if stage else ()))
    peers = torch.tensor([dist.get_rank()]) if pp_mesh is None else pp_mesh.mesh
    if stage is not None and len(peers) == len(ranks):  # the meshes hold every rank, in whatever order
        ranks = torch.stack([stage.mesh + peer - dist.get_rank() for peer in peers])
    ranks = ranks.movedim(data, list(range(len(data))))
    ranks = ranks.reshape(math.prod(ranks.shape[: len(data)]), -1)
    return ModelParallelUnit(DeviceMesh(device, ranks, mesh_dim_names=("data", "model")))


def _flagged(parameter: Tensor, context: Context) -> Any:
    """Return a plain stand-in whose gradient shares memory with this rank's part of the real one."""
    grad, facts = parameter.grad, context.facts[parameter]
    if grad is None:
        return torch.empty(0)
    split = facts.split_over is not None and facts.split_over.size() > 1
    if isinstance(grad, DTensor):
        split = any(
            not p.is_replicate() and n > 1 for p, n in zip(grad.placements, grad.device_mesh.shape, strict=True)
        )
        grad = grad.to_local()
    shard: Any = grad.detach()
    shard.grad = grad.detach()
    if context.audited:
        vars(shard).update({flag: getattr(parameter, flag) for flag in _FLAGS if hasattr(parameter, flag)})
    else:
        shard.model_parallel = split or (context.pp_mesh is not None and not facts.tied)
    return shard


def _splits_over_a_part(case: Case) -> bool:
    """Return whether some parameter is on more than one rank of the model-parallel group, but differs among them."""
    size = axis_sizes(case.layout)
    cp_holds_copies = "cp-replicated" in case.features and "fsdp" not in case.layout  # it is then a model axis
    if "partly-sharded" in case.features or (cp_holds_copies and size["pp"] * size["tp"] > 1):
        return True
    is_copied = "fsdp-replicated" in case.features or (size["tp"] > 1 and "replicated" in case.features)
    return size["pp"] > 1 and (is_copied or {"tied", "sharded"} <= case.features)


class Function(Clipper):
    """Clips with DeepSpeed's function, outside its engine."""

    package = "deepspeed"
    shim = NO_SHARED_MEMORY_OP
    limits = {"partial": "it takes plain gradients, and cannot be told that one is a term of a sum", **FIXED_GROUPS}

    def unsupported(self, case: Case) -> str | None:
        """Also refuse, where copies would add to the norm, a parameter that is split over a part of the group."""
        if case.norm_type != math.inf and _splits_over_a_part(case):
            return "its flag says that a parameter is split over the whole model-parallel group or copied, never both"
        return super().unsupported(case)

    @torch.no_grad()
    def clip(self, parameters: Iterable[Tensor], max_norm: Any, norm_type: Any, context: Context) -> Any:
        """Clip flagged stand-ins for the parameters, and return the norm."""
        mpu = groups.mpu if context.audited else None
        if mpu is None:
            mpu = _unit(context.device, context.mesh, context.pp_mesh)
        with mock.patch.object(groups, "mpu", mpu):  # the engine registers its mpu there
            return clip_grad_norm_((_flagged(given, context) for given in parameters), max_norm, norm_type, mpu)
