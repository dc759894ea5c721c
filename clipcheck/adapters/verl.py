"""Adapts verl's `fsdp2_clip_grad_norm_`."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from verl.utils import fsdp_utils

from clipcheck.adapters.torch_utils import TorchUtils
from clipcheck.api import Clipper, Context
from clipcheck.runners.blame import stateless


class Verl(Clipper):
    """Clips with verl."""

    package = "verl"
    limits = TorchUtils.limits

    def clip(
        self,
        parameters: Iterable[Tensor],
        max_norm: Any,
        norm_type: Any,
        context: Context,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Any:
        """Call `fsdp2_clip_grad_norm_`, and return its norm."""
        with stateless():
            return fsdp_utils.fsdp2_clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite, foreach)

    def logged(self, norm: Any) -> float:
        """Return the norm reduced over ranks, as verl's FSDP engine reports it."""
        return float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
