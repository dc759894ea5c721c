"""DeepSpeed: the partitions of ZeRO, and its master weights."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from clipcheck.capture import positions
from clipcheck.capture.heap import Heap
from clipcheck.capture.holders import Holder
from clipcheck.core.pieces import Piece


def zero3_holder(piece: Piece, parameter: Any) -> Holder:
    """Return a parameter that ZeRO 3 has partitioned. `piece` is the whole of it."""
    share, group = parameter.ds_tensor.ds_numel, parameter.ds_process_group
    start = min(share * dist.get_rank(group), parameter.ds_numel)
    own = positions.fragment(piece, start, min(share, parameter.ds_numel - start), "dp", positions.group_key(group))
    return Holder(parameter, {own: 0}, stored=parameter.ds_tensor)


def _joined(piece: Piece, group: Any) -> str:
    """Return a ZeRO fragment's mesh key: a tensor-parallel shard keeps its own, and others take the group's."""
    return (
        piece.mesh
        if piece.mesh == positions.STAGE or piece.size < math.prod(piece.shape)
        else positions.group_key(group)
    )


def _zero_partition(heap: Heap, fragment: Tensor) -> Tensor | None:
    """Return the flat partition of which this is a view."""
    address = fragment.untyped_storage().data_ptr()
    for optimizer in heap.instances(torch.optim.Optimizer):
        for tensor in itertools.chain.from_iterable(
            group["params"] for group in getattr(optimizer, "param_groups", ())
        ):
            if tensor.untyped_storage().data_ptr() == address:
                return tensor
    return None


def masters(heap: Heap, holders: Sequence[Holder]) -> Iterator[tuple[Tensor, Piece, int | None]]:
    """Yield each master weight that DeepSpeed has made, with what lies in it."""
    for holder in holders:
        parameter: Any = holder.tensor
        piece = holder.piece
        if getattr(parameter, "_hp_mapping", None) is not None:  # ZeRO 1 and 2
            mapping = parameter._hp_mapping
            start, within = mapping.lp_fragment_address.start, mapping.hp_fragment_address
            fragment = positions.fragment(piece, start, within.numel, "dp", _joined(piece, parameter._dp_group))
            flat = _zero_partition(heap, mapping.hp_fragment)
            if flat is not None:
                yield flat, fragment, within.start
        elif hasattr(parameter, "_z3_optimizer") and parameter.requires_grad:
            optimizer = parameter._z3_optimizer
            group, offset, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
            yield optimizer.fp32_partitioned_groups_flat[group], piece, offset
