"""OLMo-core: the clips of its train modules, and its optimizer for experts, which is not one of torch's."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from clipcheck.capture import positions
from clipcheck.capture.clips import Clip, ClipRequest, WatchedCall
from clipcheck.capture.heap import Heap
from clipcheck.capture.holders import Holder
from clipcheck.core.pieces import Piece
from clipcheck.torch_private import local

_PACKAGE = "olmo_core.train.train_module.transformer"
CLIP = Clip(f"{_PACKAGE}.train_module", "TransformerTrainModule._clip_grad_norm")
PIPELINE_CLIP = Clip(f"{_PACKAGE}.pipeline_train_module", "TransformerPipelineTrainModule._clip_grad_norm")

OPTIMIZER = "OLMoDDPOptimizer"
STEP = ("olmo_core.optim.moe_optimizer", f"{OPTIMIZER}.step")
UPDATE = (STEP[0], f"{OPTIMIZER}._step_foreach")
"""Its step first gives the master weights their gradients, and clips them. This part updates them."""


def _read(call: WatchedCall) -> ClipRequest:
    return ClipRequest(None, call.values["self"].max_grad_norm, 2)


OPTIMIZER_CLIP = Clip(STEP[0], f"{OPTIMIZER}._clip_grad", _read)


def _mastered(heap: Heap) -> Iterator[tuple[Any, str, Any, Any]]:
    """Yield each optimizer with each name, parameter and master. A master is a flat DTensor."""
    for optimizer in heap.named(OPTIMIZER):
        for group in getattr(optimizer, "param_groups", ()):
            for name, parameter in group["named_params"].items():
                yield optimizer, name, parameter, optimizer.states[f"{name}.main"]


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """Return the optimizer's groups, with this rank's part of each master weight as their `params`."""
    groups = []
    for group in getattr(optimizer, "param_groups", ()):
        groups.append(group | {"params": [local(optimizer.states[f"{name}.main"]) for name in group["named_params"]]})
    return groups


def masters(heap: Heap, holders: Sequence[Holder]) -> Iterator[tuple[Tensor, Piece, int | None]]:
    """Yield each master weight, with what lies in it."""
    pieces = {id(holder.tensor): holder.piece for holder in holders}
    for _, _, parameter, master in _mastered(heap):
        piece, count, group = pieces[id(parameter)], local(master).numel(), master.device_mesh.get_group()
        if count < piece.size:
            start, key = count * positions.along(group)[0], positions.fragments_key(piece, group)
            piece = positions.fragment(piece, start, count, "dp", key)
        yield local(master), piece, 0


def master_gradients(heap: Heap) -> Iterator[tuple[Tensor, Callable[[], Tensor | None]]]:
    """Yield each master weight, with what returns its gradient during a step."""
    for optimizer, name, _, master in _mastered(heap):
        yield local(master), functools.partial(optimizer.main_grad.get, name)
