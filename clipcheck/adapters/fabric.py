"""Adapts Lightning's `Fabric.clip_gradients`, under `ModelParallelStrategy`."""

import functools
import importlib.metadata
import os
from collections.abc import Iterable
from typing import Any

import lightning_fabric
import torch
from lightning_fabric.strategies import ModelParallelStrategy

from clipcheck.adapters.torch_utils import TorchUtils
from clipcheck.api import Clipper, Context
from clipcheck.runners.blame import stateless

_DISTRIBUTIONS = ("lightning-fabric", "pytorch-lightning")


@functools.cache
def _fabric(device: str) -> lightning_fabric.Fabric:
    """Return a Fabric that is never launched: the ranks already run, and the parameters come laid out."""
    strategy = ModelParallelStrategy(parallelize_fn=lambda module, mesh: module)
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if device == "cuda":
        devices = min(devices, torch.cuda.device_count())  # over gloo, ranks may share a GPU
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", "1"))
    return lightning_fabric.Fabric(accelerator=device, devices=devices, num_nodes=nodes, strategy=strategy)


def _distribution() -> str:
    """pytorch-lightning ships the same module, under the same version numbers."""
    installed = (name for name in _DISTRIBUTIONS if any(importlib.metadata.distributions(name=name)))
    return next(installed, _DISTRIBUTIONS[0])


class Fabric(Clipper):
    """Clips with Lightning Fabric."""

    package = _distribution()
    limits = TorchUtils.limits

    def clip(
        self,
        parameters: Iterable[torch.Tensor],
        max_norm: Any,
        norm_type: Any,
        context: Context,
        error_if_nonfinite: bool = False,  # Fabric's default is True; cases that leave it out expect no error
    ) -> Any:
        """Put the parameters in a module and an optimizer, clip them, and return the norm."""
        module = torch.nn.ParameterList(parameters)
        optimizer = torch.optim.SGD([{"params": list(module)}])  # as a group, the list may be empty
        fabric = _fabric(context.device)
        with stateless():
            return fabric.clip_gradients(
                module, optimizer, max_norm=max_norm, norm_type=norm_type, error_if_nonfinite=error_if_nonfinite
            )
