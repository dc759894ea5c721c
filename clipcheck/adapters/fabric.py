"""Lightning's `Fabric.clip_gradients`, under `ModelParallelStrategy`."""

import functools
from collections.abc import Iterable
from typing import Any

import lightning_fabric
import torch
import torch.distributed as dist
from lightning_fabric.strategies import ModelParallelStrategy

from clipcheck import Clipper, Context
from clipcheck.adapters.torch_utils import TorchUtils


@functools.cache
def _fabric(device: str) -> lightning_fabric.Fabric:
    """Never launched: the ranks already run, and the parameters come already laid out."""
    strategy = ModelParallelStrategy(parallelize_fn=lambda module, mesh: module)
    return lightning_fabric.Fabric(accelerator=device, devices=dist.get_world_size(), strategy=strategy)


class Fabric(Clipper):
    package = "lightning-fabric"
    limits = TorchUtils.limits

    def clip(
        self,
        parameters: Iterable[torch.Tensor],
        max_norm: Any,
        norm_type: Any,
        context: Context,
        error_if_nonfinite: bool = False,  # Fabric's default is True; cases that leave it out expect no error
    ) -> Any:
        module = torch.nn.ParameterList(parameters)
        optimizer = torch.optim.SGD([{"params": list(module)}])  # as a group, the list may be empty
        return _fabric(context.device).clip_gradients(
            module, optimizer, max_norm=max_norm, norm_type=norm_type, error_if_nonfinite=error_if_nonfinite
        )
