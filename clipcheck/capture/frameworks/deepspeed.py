"""DeepSpeed: its clips, the partitions of ZeRO, and its master weights."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from clipcheck.capture import positions
from clipcheck.capture.clips import Clip, ClipRequest, WatchedCall, read_as_l2
from clipcheck.capture.heap import Heap
from clipcheck.capture.holders import Holder
from clipcheck.core.pieces import Piece


def loss_scale(optimizer: Any) -> float:
    """Return the scale that the gradients of an engine's optimizer carry."""
    return float(optimizer.loss_scale if hasattr(optimizer, "loss_scale") else optimizer.loss_scale_config.cur_scale)


def _read_method(call: WatchedCall) -> ClipRequest:
    """Some of these methods have a decorator that hides the names of their arguments."""
    values = call.values
    if "args" in values:
        values = {"self": call.args[0], "total_norm": call.args[-1], **call.kwargs}
    optimizer = values["self"]
    return ClipRequest(None, optimizer.clip_grad or math.inf, 2, values["total_norm"], loss_scale(optimizer))


CLIP = Clip("deepspeed.runtime.utils", "clip_grad_norm_")
OPTIMIZER_CLIPS = (
    Clip("deepspeed.runtime.utils", "clip_tensors_by_global_norm", read_as_l2),
    Clip("deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer.unscale_and_clip_grads", _read_method),
    Clip("deepspeed.runtime.fp16.unfused_optimizer", "FP16_UnfusedOptimizer.unscale_and_clip_grads", _read_method),
    Clip("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3.unscale_and_clip_grads", _read_method),
    Clip("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer.unscale_and_clip_grads", _read_method),
)


def zero3_holder(piece: Piece, parameter: Any) -> Holder:
    """Return a parameter that ZeRO 3 has partitioned. `piece` is the whole of it."""
    share, group = parameter.ds_tensor.ds_numel, parameter.ds_process_group
    start = min(share * dist.get_rank(group), parameter.ds_numel)
    fragment = positions.fragment(
        piece, start, min(share, parameter.ds_numel - start), "dp", positions.group_key(group)
    )
    return Holder(parameter, {fragment: 0}, stored=parameter.ds_tensor)


def _joined(piece: Piece, group: Any) -> str:
    """Return a ZeRO fragment's mesh key: a tensor-parallel shard keeps its own, and others take the group's."""
    is_placed = piece.mesh == positions.STAGE or piece.size < math.prod(piece.shape)
    return piece.mesh if is_placed else positions.group_key(group)


def _zero_partition(heap: Heap, fragment: Tensor) -> Tensor | None:
    """Return the flat partition of which this is a view."""
    address = fragment.untyped_storage().data_ptr()
    for optimizer in heap.instances(torch.optim.Optimizer):
        for group in getattr(optimizer, "param_groups", ()):
            for tensor in group["params"]:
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
