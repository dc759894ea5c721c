"""Adapts AReaL's `fsdp2_clip_grad_norm`, which sums over one process group each for FSDP, TP and the pipeline."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from clipcheck.adapters.split_axes import FIXED_GROUPS, axes_of, axis_sizes, split_axes
from clipcheck.api import Case, Clipper, Context
from clipcheck.capture.frameworks import areal

fsdp2_clip_grad_norm = areal.CLIP.load()


def _group(context: Context, *names: str) -> ProcessGroup | None:
    """Return the group along the first of these axes that the stage's mesh has."""
    axis = next((name for name in names if name in axes_of(context.mesh)), None)
    return None if context.mesh is None or axis is None else context.mesh.get_group(axis)


def _fsdp_group(context: Context) -> ProcessGroup | None:
    """Return the ranks that FSDP shards over. Without `fsdp`, parameters are either sharded or replicated over `cp`."""
    shards_over_cp = any("cp" in split_axes(parameter, facts) for parameter, facts in context.facts.items())
    return _group(context, "fsdp_cp", "fsdp", *["cp"] * shards_over_cp)


def _has_experts_beyond_its_groups(case: Case) -> bool:
    size = axis_sizes(case.layout)
    shards = size["fsdp"] * size["tp"] * (1 if "cp-replicated" in case.features else size["cp"])
    return "experts" in case.features and ("cp-replicated" in case.features or shards % size["ep"] != 0)


class Areal(Clipper):
    """Clips with AReaL."""

    package = "areal"
    limits = {
        "tied": "AReaL refuses weight tying together with pipeline parallelism",
        "fsdp-replicated": "it takes one FSDP group for all gradients, and cannot be told that some are whole along it",
        "string-norm": "norm_type is declared as a float, and no string is documented",
        "generator": "the parameters are declared as a list",
        "own-mesh": FIXED_GROUPS["own-mesh"],
    }
    offloads = False

    def unsupported(self, case: Case) -> str | None:
        """Also refuse the shards that its three groups cannot describe."""
        if "plain-shards" in case.features and case.layout.get("tp", 1) > 1:
            return "it takes every plain tensor to be the same on all ranks of tp, and cannot be told otherwise"
        if _has_experts_beyond_its_groups(case):
            return "it takes no group for experts, so they must be split over the same ranks as the other weights"
        return super().unsupported(case)

    def clip(self, parameters: Iterable[Tensor], max_norm: Any, norm_type: Any, context: Context) -> Any:
        """Call `fsdp2_clip_grad_norm` with the layout's groups, and return its norm."""
        return fsdp2_clip_grad_norm(
            parameters,
            max_norm,
            fsdp_group=_fsdp_group(context),
            tp_group=_group(context, "tp"),
            pp_group=None if context.pp_mesh is None else context.pp_mesh.get_group(),
            norm_type=norm_type,
            offload_params=self.offloads,
        )


class Offloading(Areal):
    """Sets `offload_params`, under which AReaL adds each gradient's norm up in Python."""

    offloads = True
