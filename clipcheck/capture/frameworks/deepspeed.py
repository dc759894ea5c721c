"""DeepSpeed: its clips, its experts, the partitions of ZeRO, and its master weights."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from clipcheck.capture import positions
from clipcheck.capture.clips import Clip, ClipRequest, WatchedCall, read_as_l2
from clipcheck.capture.heap import Heap, is_a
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
    Clip("deepspeed.runtime.zero.stage3", "DeepSpeedZeroOptimizer_Stage3._grad_scale_for_cpu_adam", _read_method),
    Clip("deepspeed.runtime.zero.stage_1_and_2", "DeepSpeedZeroOptimizer.unscale_and_clip_grads", _read_method),
)


def given_to_step(arguments: dict[str, Any]) -> tuple[float, list[Tensor]]:
    """Return the factor that a fused optimizer's step is told to apply, and any gradients that it is given."""
    factor = float(arguments.get("grad_scale") or 1) / float(arguments.get("scale") or 1)
    return factor, [gradient for group in arguments.get("grads") or () for gradient in group]


def expert_prefixes(model: nn.Module) -> dict[str, str]:
    """Return the names that experts have in the whole model. Each rank counts its own from 0."""
    prefixes = {}
    for name, layer in nn.Module.named_modules(model):
        if is_a(layer, "MOELayer") and getattr(layer, "ep_group", None) is not None:
            experts, count = f"{name}.experts.deepspeed_experts", layer.num_local_experts
            for number in range(count):
                prefixes[f"{experts}.{number}."] = f"{experts}.{dist.get_rank(layer.ep_group) * count + number}."
    return prefixes


def zero3_holder(piece: Piece, parameter: Any) -> Holder:
    """Return a parameter that ZeRO 3 has partitioned. `piece` is the whole of it."""
    share, group = parameter.ds_tensor.ds_numel, parameter.ds_process_group
    start = min(share * dist.get_rank(group), parameter.ds_numel)
    fragment = positions.fragment(
        piece, start, min(share, parameter.ds_numel - start), "dp", positions.group_key(group)
    )
    return Holder(parameter, {fragment: 0}, stored=parameter.ds_tensor)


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
            fragment = positions.fragment(
                piece, start, within.numel, "dp", positions.fragments_key(piece, parameter._dp_group)
            )
            flat = _zero_partition(heap, mapping.hp_fragment)
            if flat is not None:
                yield flat, fragment, within.start
        elif hasattr(parameter, "_z3_optimizer") and parameter.requires_grad:
            optimizer = parameter._z3_optimizer
            group, offset, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
            yield optimizer.fp32_partitioned_groups_flat[group], piece, offset
