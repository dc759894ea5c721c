"""Adapts VeOmni's `veomni_clip_grad_norm`, with its DDP, FSDP2 and expert paths."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from veomni.distributed.parallel_state import init_parallel_state

from clipcheck.adapters.split_axes import axis_sizes
from clipcheck.adapters.torch_utils import NO_PLAIN_SHARDS
from clipcheck.api import Case, Clipper, Context
from clipcheck.capture.frameworks import veomni

veomni_clip_grad_norm = veomni.CLIP.load()


@functools.cache
def _init_state(
    device: str, ddp: int = 1, fsdp: int | None = None, cp: int | None = None, ep: int = 1, **_: int
) -> None:
    init_parallel_state(
        dp_size=ddp * (fsdp or 1),
        dp_replicate_size=ddp,
        dp_shard_size=fsdp or 1,
        ulysses_size=cp or 1,
        dp_mode="fsdp2" if fsdp or cp else "ddp",
        device_type=device,
        extra_parallel_sizes=(ep,),
    )


class VeOmni(Clipper):
    """Clips with VeOmni."""

    package = "veomni"

    def unsupported(self, case: Case) -> str | None:
        """Refuse the layouts that VeOmni rejects, and the placements that its clip cannot be told of."""
        size = axis_sizes(case.layout)
        if size["tp"] > 1 or size["pp"] > 1:
            return "VeOmni's arguments reject tensor and pipeline parallelism on purpose"
        if size["ep"] == 1:
            return NO_PLAIN_SHARDS if "plain-shards" in case.features else None
        if "fsdp" not in case.layout or size["fsdp"] * size["cp"] % size["ep"]:
            return "VeOmni rejects, on purpose, an ep that does not divide the ranks that FSDP shards over"
        if case.features & {"fsdp-replicated", "cp-replicated", "partial"}:
            return "the expert path documents fixed groups: every gradient is reduced, and sharded by VeOmni's FSDP"
        return None

    def clip(
        self,
        parameters: Iterable[Tensor],
        max_norm: Any,
        norm_type: Any,
        context: Context,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Any:
        """Set up VeOmni's parallel state for the layout, clip, and return the norm."""
        _init_state(context.device, **context.layout)
        if len(context.model_parts) == 1:  # an audited model has its own lists of experts, or lacks them
            return veomni_clip_grad_norm(context.model_parts[0], max_norm, norm_type, error_if_nonfinite, foreach)
        model: Any = nn.ParameterList(parameters)
        if context.layout.get("ep", 1) > 1:
            # VeOmni's build_optimizer leaves these lists on the model.
            trained = [parameter for parameter in model if parameter.requires_grad]
            model._extra_parallel_param_groups = {
                "ep": [parameter for parameter in trained if context.facts[parameter].expert],
                "non_extra_parallel": [parameter for parameter in trained if not context.facts[parameter].expert],
            }
        return veomni_clip_grad_norm(model, max_norm, norm_type, error_if_nonfinite, foreach)
