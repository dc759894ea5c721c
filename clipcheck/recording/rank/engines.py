"""Reads how FSDP1, DeepSpeed and Megatron have laid out parameters, which their plain tensors do not say."""

import dataclasses
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from clipcheck.capture import flat_params
from clipcheck.capture.tensors import axis_names
from clipcheck.recording.rank import positions
from clipcheck.recording.rank.heap import Heap, is_a
from clipcheck.recording.rank.holders import Holder, Slot
from clipcheck.recording.rank.positions import Axes
from clipcheck.recording.records import Piece

_MEGATRON_AXES = {
    "pp": "get_pipeline_model_parallel_group",
    "dp": "get_data_parallel_group",
    "cp": "get_context_parallel_group",
    "tp": "get_tensor_model_parallel_group",
    "ep": "get_expert_model_parallel_group",
    "etp": "get_expert_tensor_parallel_group",
}


def _along(group: Any) -> tuple[int, int]:
    return dist.get_rank(group), dist.get_world_size(group)


def _key(group: Any) -> str:
    return positions.mesh_key(dist.get_process_group_ranks(group or dist.group.WORLD))


def _megatron() -> Any:
    state = sys.modules.get("megatron.core.parallel_state")
    return state if state is not None and state.model_parallel_is_initialized() else None


def engine_axes(heap: Heap, modules: Iterable[nn.Module]) -> Axes:
    """Return the axes along which the job's pipeline and its wrappers lay out the ranks."""
    found: Axes = {}
    if state := _megatron():
        found = {axis: _along(getattr(state, getter)()) for axis, getter in _MEGATRON_AXES.items()}
    for stage in heap.named("_PipelineStageBase"):
        found["pp"] = stage.group_rank, stage.group_size
    for module in modules:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            found.setdefault("ddp", _along(module.process_group))
        elif is_a(module, "DeepSpeedEngine"):
            found.setdefault("dp", _along(module.seq_data_parallel_group))
    return found


class Fsdp1:
    """The pieces of the parameters that FSDP1 has flattened."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        units = [module for module in modules if isinstance(module, FullyShardedDataParallel)]
        self.pieces = flat_params.find_pieces(units)
        meshes = (mesh for own in self.pieces.values() for each in own for mesh in (each.outer_mesh, each.split_over))
        self.meshes = list({id(mesh): mesh for mesh in meshes if mesh is not None}.values())

    @staticmethod
    def slot(piece: Piece, own: flat_params.Piece) -> Slot:
        """Return where a flattened parameter lies. `piece` is the whole of it."""
        offset = None if own.window is None else own.window.start
        if own.strides != torch.empty(own.shape, device="meta").stride():  # its shards follow the order in memory
            unknown = positions.plain_piece(piece.name, [len(own.span)], piece.dtype)
            return Slot(dataclasses.replace(unknown, order=piece.order), offset)
        if own.split_over is not None:
            mesh = positions.mesh_key(own.split_over.mesh.tolist())
            piece = positions.fragment(piece, own.span.start, len(own.span), axis_names(own.split_over)[0], mesh)
        return Slot(piece, offset)


def zero3_holder(piece: Piece, parameter: Any) -> Holder:
    """Return a parameter that ZeRO 3 has partitioned. `piece` is the whole of it."""
    share, group = parameter.ds_tensor.ds_numel, parameter.ds_process_group
    start = min(share * dist.get_rank(group), parameter.ds_numel)
    own = positions.fragment(piece, start, min(share, parameter.ds_numel - start), "dp", _key(group))
    return Holder(parameter, [Slot(own, 0)], stored=parameter.ds_tensor)


def megatron_piece(piece: Piece, parameter: Any) -> Piece:
    """Return the piece as the shard that Megatron's attributes say it is."""
    state = _megatron()
    if state is None:
        return piece
    is_expert = not getattr(parameter, "allreduce", True)
    mesh = f"experts {state.get_expert_model_parallel_rank()}" if is_expert else positions.STAGE
    dim = getattr(parameter, "partition_dim", -1)
    axis = "etp" if is_expert else "tp"
    index, size = _along(getattr(state, _MEGATRON_AXES[axis])())
    if size == 1 or not getattr(parameter, "tensor_model_parallel", False) or not 0 <= dim < len(piece.shape):
        return dataclasses.replace(piece, mesh=mesh)
    stride = getattr(parameter, "partition_stride", 1)
    shape = tuple(length * size if own == dim else length for own, length in enumerate(piece.shape))
    return positions.split(piece, shape, [(axis, positions.fused_shard(dim, stride), size, index)], mesh)


def megatron_prefixes(model: nn.Module) -> dict[str, str]:
    """Return the names that Megatron's layers have in the whole model. Each stage counts its own from 0."""
    layers = ((name, module) for name, module in model.named_modules() if is_a(module, "BaseTransformerLayer"))
    return {
        f"{name}.": f"{name.rpartition('.')[0]}.{layer.layer_number - 1}."
        for name, layer in layers
        if name.rpartition(".")[2].isdigit()
    }


def masters(heap: Heap, holders: Sequence[Holder]) -> Iterator[tuple[Tensor, Slot]]:
    """Yield each master weight that DeepSpeed or Megatron has made, with what lies in it."""
    by_id = {id(holder.tensor): holder for holder in holders}
    for holder in holders:
        parameter: Any = holder.tensor
        piece = holder.slots[0].piece
        if getattr(parameter, "_hp_mapping", None) is not None:  # ZeRO 1 and 2
            mapping = parameter._hp_mapping
            start, within = mapping.lp_fragment_address.start, mapping.hp_fragment_address
            own = positions.fragment(piece, start, within.numel, "dp", _joined(piece, parameter._dp_group))
            flat = _zero_partition(heap, mapping.hp_fragment)
            if flat is not None:
                yield flat, Slot(own, within.start)
        elif hasattr(parameter, "_z3_optimizer") and parameter.requires_grad:
            optimizer = parameter._z3_optimizer
            group, offset, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
            yield optimizer.fp32_partitioned_groups_flat[group], Slot(piece, offset)
        elif getattr(parameter, "main_param", None) is not None and not hasattr(parameter, "main_param_sharded"):
            yield parameter.main_param, Slot(piece)
    for optimizer in heap.named("DistributedOptimizer"):
        if hasattr(optimizer, "shard_fp32_groups"):
            parameters = [*optimizer.model_float16_groups, *optimizer.model_fp32_groups]
            shards = [*optimizer.shard_fp32_from_float16_groups, *optimizer.shard_fp32_groups]
            for parameter, master in zip(_flat(parameters), _flat(shards), strict=True):
                within, piece = (
                    optimizer._get_model_param_range_map(parameter)["param"],
                    by_id[id(parameter)].slots[0][0],
                )
                yield master, Slot(positions.fragment(piece, within.start, within.size, "dp", piece.mesh), 0)


def _flat(groups: Iterable[Iterable[Tensor]]) -> list[Tensor]:
    return [each for group in groups for each in group]


def _joined(piece: Piece, group: Any) -> str:
    """A piece that is already placed across its stage stays so. Any other is known throughout the group."""
    return piece.mesh if piece.mesh == positions.STAGE or piece.size < math.prod(piece.shape) else _key(group)


def _zero_partition(heap: Heap, fragment: Tensor) -> Tensor | None:
    """Return the flat partition of which this is a view."""
    address = fragment.untyped_storage().data_ptr()
    for optimizer in heap.instances(torch.optim.Optimizer):
        for tensor in _flat(group["params"] for group in getattr(optimizer, "param_groups", ())):
            if tensor.untyped_storage().data_ptr() == address:
                return tensor
    return None
