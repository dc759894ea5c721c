"""What clipcheck knows of each framework, one file for each. None of them imports its framework."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from clipcheck.capture import positions
from clipcheck.capture.frameworks import (
    accelerate,
    areal,
    automodel,
    d9d,
    deepspeed,
    megatron,
    nanotron,
    olmo_core,
    pytorch,
    torchrec,
    torchtitan,
    transformers,
    veomni,
    verl,
)
from clipcheck.capture.heap import Heap, is_a
from clipcheck.capture.holders import Holder
from clipcheck.capture.positions import Axes
from clipcheck.core.pieces import Piece
from clipcheck.core.scripts import Wrapper

CLIPS = (
    *pytorch.CLIPS,
    accelerate.CLIP,
    areal.CLIP,
    automodel.CLIP,
    d9d.CLIP,
    deepspeed.CLIP,
    *deepspeed.OPTIMIZER_CLIPS,
    megatron.CLIP,
    nanotron.CLIP,
    olmo_core.CLIP,
    olmo_core.PIPELINE_CLIP,
    olmo_core.OPTIMIZER_CLIP,
    torchrec.CLIP,
    torchtitan.CLIP,
    transformers.CLIP,
    veomni.CLIP,
    verl.CLIP,
)
"""The recorder finds these by itself."""
_WRAPPERS = {
    ("torch", "DistributedDataParallel"): Wrapper.DDP,
    ("torch", "FullyShardedDataParallel"): Wrapper.FSDP1,
    ("torch", "FSDPModule"): Wrapper.FSDP2,
    ("deepspeed", "DeepSpeedEngine"): Wrapper.DEEPSPEED,
    ("megatron", "DistributedDataParallel"): Wrapper.MEGATRON,
}


def wrappers(modules: Iterable[nn.Module]) -> tuple[str, ...]:
    """Return the names of the wrappers among a job's modules."""
    classes = {base for kind in set(map(type, modules)) for base in kind.__mro__}
    names = {(base.__module__.partition(".")[0], base.__name__) for base in classes}
    return tuple(wrapper.value for name, wrapper in _WRAPPERS.items() if name in names)


def engine_axes(heap: Heap, modules: Iterable[nn.Module]) -> Axes:
    """Return the axes along which the job's pipeline and its wrappers lay out the ranks."""
    axes = megatron.axes()
    for stage in heap.named("_PipelineStageBase"):
        axes["pp"] = stage.group_rank, stage.group_size
    for module in modules:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            axes.setdefault("ddp", positions.along(module.process_group))
        elif is_a(module, "DeepSpeedEngine"):
            axes.setdefault("dp", positions.along(module.seq_data_parallel_group))
        elif is_a(module, "MOELayer") and getattr(module, "ep_group", None) is not None:
            axes.setdefault("ep", positions.along(module.ep_group))
    return axes


def masters(heap: Heap, holders: Sequence[Holder]) -> list[tuple[Tensor, Piece, int | None]]:
    """Return each master weight that an engine has made, with what lies in it."""
    return [*deepspeed.masters(heap, holders), *megatron.masters(heap, holders), *olmo_core.masters(heap, holders)]
