"""Adapts `Accelerator.clip_grad_norm_`, which groups DTensor gradients by mesh."""

import functools
from collections.abc import Iterable
from typing import Any

from accelerate import Accelerator
from torch import Tensor

from clipcheck.adapters.torch_utils import TorchUtils
from clipcheck.api import Clipper, Context


@functools.cache
def _accelerator(device: str) -> Accelerator:
    """Return an Accelerator, which adopts the process group that the rank has already joined."""
    return Accelerator(cpu=device == "cpu")


class Accelerate(Clipper):
    """Clips with Hugging Face Accelerate."""

    package = "accelerate"
    limits = TorchUtils.limits

    def clip(self, parameters: Iterable[Tensor], max_norm: Any, norm_type: Any, context: Context) -> Any:
        """Call `Accelerator.clip_grad_norm_`, and return its norm."""
        return _accelerator(context.device).clip_grad_norm_(parameters, max_norm, norm_type)
