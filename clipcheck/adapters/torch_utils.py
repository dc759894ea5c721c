"""Adapts `torch.nn.utils.clip_grad_norm_`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from clipcheck.api import Clipper, Context
from clipcheck.runners.blame import stateless

NO_PIPELINE = "it takes no pipeline group, and sees one stage's parameters only"
NO_PLAIN_SHARDS = "it takes no process group, so a plain tensor is whole"


class TorchUtils(Clipper):
    """Clips with torch's own function."""

    package = "torch"
    limits = {"pipeline": NO_PIPELINE, "plain-shards": NO_PLAIN_SHARDS}

    def function(self) -> Callable[..., Any]:
        """Return the function, which takes torch's arguments."""
        return torch.nn.utils.clip_grad_norm_

    def clip(
        self,
        parameters: Iterable[torch.Tensor],
        max_norm: Any,
        norm_type: Any,
        context: Context,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Any:
        """Call the function, and return its norm."""
        with stateless():
            return self.function()(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
