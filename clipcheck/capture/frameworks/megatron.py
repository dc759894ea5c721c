"""Megatron Core: its axes, its shards, the names of its layers, and its master weights."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from clipcheck.capture import positions
from clipcheck.capture.heap import Heap, is_a
from clipcheck.capture.holders import Holder
from clipcheck.capture.positions import Axes
from clipcheck.core.pieces import Piece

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


def megatron_piece(piece: Piece, parameter: Any) -> Piece:
    """Return the piece as the shard that Megatron's attributes say it is."""
    state = _megatron()
    if state is None:
        return piece
    is_expert = not getattr(parameter, "allreduce", True)
    mesh = f"experts {state.get_expert_model_parallel_rank()}" if is_expert else positions.STAGE
    dim = getattr(parameter, "partition_dim", -1)
    axis = "etp" if is_expert else "tp"
    index, size = positions.along(getattr(state, _MEGATRON_AXES[axis])())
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


def _flat(groups: Iterable[Iterable[Tensor]]) -> list[Tensor]:
    return [each for group in groups for each in group]


def axes() -> Axes:
    """Return the axes along which Megatron has laid out the ranks, if it has."""
    state = _megatron()
    if state is None:
        return {}
    return {axis: positions.along(getattr(state, getter)()) for axis, getter in _MEGATRON_AXES.items()}


def masters(heap: Heap, holders: Sequence[Holder]) -> Iterator[tuple[Tensor, Piece, int | None]]:
    """Yield each master weight that Megatron has made, with what lies in it."""
    pieces = {id(holder.tensor): holder.piece for holder in holders}
    for holder in holders:
        parameter: Any = holder.tensor
        if getattr(parameter, "main_param", None) is not None and not hasattr(parameter, "main_param_sharded"):
            yield parameter.main_param, pieces[id(parameter)], None
    for optimizer in heap.named("DistributedOptimizer"):
        if hasattr(optimizer, "shard_fp32_groups"):
            parameters = [*optimizer.model_float16_groups, *optimizer.model_fp32_groups]
            shards = [*optimizer.shard_fp32_from_float16_groups, *optimizer.shard_fp32_groups]
            for parameter, master in zip(_flat(parameters), _flat(shards), strict=True):
                within, piece = optimizer._get_model_param_range_map(parameter)["param"], pieces[id(parameter)]
                yield master, positions.fragment(piece, within.start, within.size, "dp", piece.mesh), 0
