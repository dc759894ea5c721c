"""Adapts torchtitan's `clip_grad_norm_`, with its pipeline and expert paths."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torchtitan.distributed.utils import clip_grad_norm_

from clipcheck.adapters.torch_utils import NO_PLAIN_SHARDS
from clipcheck.api import Case, Clipper, Context


class Torchtitan(Clipper):
    """Clips with torchtitan."""

    package = "torchtitan"
    limits = {
        "plain-shards": NO_PLAIN_SHARDS,
        "tied": "torchtitan refuses weight tying together with pipeline parallelism",
    }

    def unsupported(self, case: Case) -> str | None:
        """Also refuse plain tensors under expert parallelism."""
        if "ep" in case.layout and "plain" in case.features:
            return "the expert path asserts that every parameter is a DTensor"
        return super().unsupported(case)

    def clip(
        self,
        parameters: Iterable[Tensor],
        max_norm: Any,
        norm_type: Any,
        context: Context,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Any:
        """Call `clip_grad_norm_` with the pipeline's mesh, and return its norm."""
        ep_enabled = context.expert_mesh is not None
        return clip_grad_norm_(
            parameters, max_norm, norm_type, error_if_nonfinite, foreach, context.pp_mesh, ep_enabled
        )
