"""Adapts torchrec's `GradientClippingOptimizer`, which is entered through `step()`."""

from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import KeyedOptimizer

from clipcheck.adapters.control import shard_groups
from clipcheck.adapters.torch_utils import NO_PIPELINE, NO_PLAIN_SHARDS
from clipcheck.api import Clipper, Context

_KEEPS_NORM = hasattr(GradientClippingOptimizer, "last_total_grad_norm")


class _NoUpdate(KeyedOptimizer):
    def step(self, closure: Any = None) -> None:
        """Leave the weights alone, so that the wrapper's step only clips."""


def _step(optimizer: GradientClippingOptimizer) -> Any:
    """Take the step and return its norm. Older versions discard the norm, so it is noted on its way."""
    if _KEEPS_NORM:
        optimizer.step()
        return optimizer.last_total_grad_norm
    norms = [None]

    def noting(clip: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            norms.append(clip(*args, **kwargs))
            return norms[-1]

        return call

    optimizer.clip_grad_norm_ = noting(optimizer.clip_grad_norm_)
    with mock.patch.object(torch.nn.utils, "clip_grad_norm_", noting(torch.nn.utils.clip_grad_norm_)):
        optimizer.step()
    return norms[-1]


class GlobalClipping(Clipper):
    """Clips with `enable_global_grad_clip=True`, and each parameter's shard groups in `param_to_pgs`."""

    package = "torchrec"
    shim = None if _KEEPS_NORM else "step() discards the norm, so it is read from the clip function that step() calls"
    limits = {"pipeline": NO_PIPELINE}

    def options(self, parameters: list[Tensor], context: Context) -> dict[str, Any]:
        """Return the keyword arguments for the optimizer."""
        groups = {parameter: list(shard_groups(parameter, context)) for parameter in parameters}
        return {"enable_global_grad_clip": True, "param_to_pgs": groups}

    def clip(self, parameters: Iterable[Tensor], max_norm: Any, norm_type: Any, context: Context) -> Any:
        """Step an optimizer that only clips, and return the norm."""
        held = list(parameters)
        inner = _NoUpdate({str(i): parameter for i, parameter in enumerate(held)}, {}, [{"params": held}])
        options = self.options(held, context)
        return _step(GradientClippingOptimizer(inner, GradientClipping.NORM, max_norm, norm_type, **options))


class DefaultClipping(GlobalClipping):
    """Clips by norm, with every other option at its default."""

    limits = {**GlobalClipping.limits, "plain-shards": NO_PLAIN_SHARDS}

    def options(self, parameters: list[Tensor], context: Context) -> dict[str, Any]:
        """Return no options."""
        return {}
