"""Adapts verl's `fsdp2_clip_grad_norm_`."""

from collections.abc import Callable
from typing import Any

from torch.distributed.tensor import DTensor

from clipcheck.adapters.torch_utils import TorchUtils
from clipcheck.capture.frameworks import verl

fsdp2_clip_grad_norm_ = verl.CLIP.load()


class Verl(TorchUtils):
    """Clips with verl."""

    package = "verl"

    def function(self) -> Callable[..., Any]:
        """Return verl's function."""
        return fsdp2_clip_grad_norm_

    def logged(self, norm: Any) -> float:
        """Return the norm reduced over ranks, as verl's FSDP engine reports it."""
        return float(norm.full_tensor() if isinstance(norm, DTensor) else norm)
