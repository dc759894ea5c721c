"""Megatron Core: its clip, its axes, its shards, the names of its layers, and its master weights."""

import dataclasses
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from clipcheck.capture import positions
from clipcheck.capture.clips import Clip, read_as_l2
from clipcheck.capture.heap import Heap, is_a
from clipcheck.capture.holders import Holder
from clipcheck.capture.positions import Axes
from clipcheck.core.pieces import Piece

CLIP = Clip("megatron.core.optimizer.clip_grads", "clip_grad_by_total_norm_fp32", read_as_l2)
_OFFLOADING = "HybridDeviceOptimizer"
_MEGATRON_AXES = {
    "pp": "get_pipeline_model_parallel_group",
    "dp": "get_data_parallel_group",
    "cp": "get_context_parallel_group",
    "tp": "get_tensor_model_parallel_group",
    "ep": "get_expert_model_parallel_group",
    "etp": "get_expert_tensor_parallel_group",
}


def _megatron() -> Any:
    state = sys.modules.get("megatron.core.parallel_state")
    return state if state is not None and state.model_parallel_is_initialized() else None


def is_expert(parameter: Tensor) -> bool:
    """Return whether Megatron's flags put a parameter among the experts."""
    return not getattr(parameter, "allreduce", True)


def megatron_piece(piece: Piece, parameter: Any) -> Piece:
    """Return the piece as the shard that Megatron's attributes say it is."""
    state = _megatron()
    if state is None:
        return piece
    mesh = f"experts {state.get_expert_model_parallel_rank()}" if is_expert(parameter) else positions.STAGE
    dim = getattr(parameter, "partition_dim", -1)
    axis = "etp" if is_expert(parameter) else "tp"
    index, size = positions.along(getattr(state, _MEGATRON_AXES[axis])())
    if size == 1 or not getattr(parameter, "tensor_model_parallel", False) or not 0 <= dim < len(piece.shape):
        return dataclasses.replace(piece, mesh=mesh)
    stride = getattr(parameter, "partition_stride", 1)
    shape = tuple(length * size if number == dim else length for number, length in enumerate(piece.shape))
    return positions.split(piece, shape, [(axis, positions.fused_shard(dim, stride), size, index)], mesh)


def megatron_prefixes(model: nn.Module) -> dict[str, str]:
    """Return the names that Megatron's layers have in the whole model. Each stage counts its own from 0."""
    layers = ((name, module) for name, module in model.named_modules() if is_a(module, "BaseTransformerLayer"))
    return {
        f"{name}.": f"{name.rpartition('.')[0]}.{layer.layer_number - 1}."
        for name, layer in layers
        if name.rpartition(".")[2].isdigit()
    }


def axes() -> Axes:
    """Return the axes along which Megatron has laid out the ranks, if it has."""
    state = _megatron()
    if state is None:
        return {}
    return {axis: positions.along(getattr(state, getter)()) for axis, getter in _MEGATRON_AXES.items()}


def whole_master(parameter: Any) -> Tensor:
    """Return the fp32 copy that an optimizer keeps of all of a parameter, or else the parameter itself."""
    master = getattr(parameter, "main_param", None)
    return parameter if master is None or hasattr(parameter, "main_param_sharded") else master


def distributed_masters(optimizer: Any) -> Iterator[tuple[Tensor, Tensor, slice]]:
    """Yield each parameter that a distributed optimizer updates on this rank, its master, and which elements it has."""
    if hasattr(optimizer, "shard_fp32_groups"):  # a stub has none, nor has another framework's class of that name
        parameters = itertools.chain(*optimizer.model_float16_groups, *optimizer.model_fp32_groups)
        shards = optimizer.shard_fp32_from_float16_groups
        if any(shard is None for group in shards for shard in group):  # a precision-aware optimizer hides its masters
            shards = optimizer.shard_float16_groups
        for parameter, master in zip(parameters, itertools.chain(*shards, *optimizer.shard_fp32_groups), strict=True):
            within = optimizer._get_model_param_range_map(parameter)["param"]
            yield parameter, master, slice(within.start, within.end)


def masters(heap: Heap, holders: Sequence[Holder]) -> Iterator[tuple[Tensor, Piece, int | None]]:
    """Yield each master weight that Megatron has made, with what lies in it."""
    pieces = {id(holder.tensor): holder.piece for holder in holders}
    for holder in holders:
        if (master := whole_master(holder.tensor)) is not holder.tensor:
            yield master, holder.piece, None
    for optimizer in heap.named("DistributedOptimizer"):
        for parameter, master, elements in distributed_masters(optimizer):
            piece, count = pieces[id(parameter)], elements.stop - elements.start
            yield master, positions.fragment(piece, elements.start, count, "dp", piece.mesh), 0


def is_inner_optimizer(heap: Heap, optimizer: Any) -> bool:
    """Return whether an optimizer is one of those to which Megatron's, under CPU offload, hands its work."""
    return any(optimizer is inner for outer in heap.named(_OFFLOADING) for inner in outer.sub_optimizers)


def offloaded_copies(heap: Heap) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each tensor of such an optimizer, with the copy that is updated in its place."""
    for optimizer in heap.named(_OFFLOADING):
        yield from ((tensor, copy) for tensor, copy in optimizer.param_to_inner_param.items() if copy is not tensor)
