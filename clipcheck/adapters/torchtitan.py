"""Adapts torchtitan's `clip_grad_norm_`, with its pipeline and expert paths."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from clipcheck.adapters.torch_utils import NO_PLAIN_SHARDS
from clipcheck.api import Case, Clipper, Context
from clipcheck.capture.frameworks import torchtitan

clip_grad_norm_ = torchtitan.CLIP.load()
_HAS_EXPERT_PATH = "ep_enabled" in inspect.signature(clip_grad_norm_).parameters
"""Up to 0.3.0 it is told that there are experts. Later versions group gradients by mesh."""


class Torchtitan(Clipper):
    """Clips with torchtitan."""

    package = "torchtitan"
    limits = {
        "plain-shards": NO_PLAIN_SHARDS,
        "tied": "torchtitan refuses weight tying together with pipeline parallelism",
    }

    def unsupported(self, case: Case) -> str | None:
        """Also refuse plain tensors and unnamed meshes on the expert path, in the versions that have one."""
        if _HAS_EXPERT_PATH and "ep" in case.layout and "plain" in case.features:
            return "the expert path asserts that every parameter is a DTensor"
        if _HAS_EXPERT_PATH and "ep" in case.layout and "unnamed-mesh" in case.features:
            return "the expert path asserts that every mesh has names"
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
        experts = {"ep_enabled": context.expert_mesh is not None} if _HAS_EXPERT_PATH else {}
        return clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite, foreach, context.pp_mesh, **experts)
