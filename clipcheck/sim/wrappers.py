"""What DataLoader, DistributedDataParallel and DataParallel need of a GPU: pinned memory, and several devices."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from clipcheck import torch_private
from clipcheck.sim.device import NAME


def _is_pinned(tensor: Tensor, device: Any = None) -> bool:
    return hasattr(tensor.untyped_storage(), "simulated_pin")


def _pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    pinned = tensor if _is_pinned(tensor) else tensor.clone()
    vars(pinned.untyped_storage())["simulated_pin"] = True
    return pinned


@contextlib.contextmanager
def _pinning_in_cpp() -> Iterator[None]:
    """Return a context in which C++ code that asks for pinned memory gets ordinary memory, and takes it for pinned."""

    def allocate(name: str, *args: Any, **options: Any) -> Tensor:
        keys = torch_private.dispatch_keys_of(options.get("device") or torch.device("cpu"))
        return torch_private.aten_operator(name).redispatch(keys, *args, **options | {"pin_memory": None})

    kernels = {name: functools.partial(allocate, name) for name in ("empty.memory_format", "empty_strided")}
    with torch_private.overriding(kernels | {"is_pinned": lambda tensor, device=None: True}, "BackendSelect"):
        yield


def _let_ddp_find_unused_parameters() -> None:
    """To find them, DDP pins a map of the parameters during the backward pass."""
    ddp: Any = nn.parallel.DistributedDataParallel
    forward = ddp.forward
    is_needed = False

    @functools.wraps(forward)
    def noting_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_needed
        is_needed |= self.find_unused_parameters or self.static_graph
        return forward(self, *args, **kwargs)

    def backward(run_backward: Any, *args: Any, **kwargs: Any) -> Any:
        with _pinning_in_cpp() if is_needed else contextlib.nullcontext():
            return run_backward(*args, **kwargs)

    ddp.forward = noting_forward
    torch_private.wrap_backward(backward)


def _share(tensor: Tensor, index: int, count: int, dim: int) -> Tensor:
    return (tensor.chunk(count, dim)[index] if tensor.dim() else tensor).to(NAME)


def _gather(dim: int, *outputs: Any) -> Any:
    if not isinstance(outputs[0], Tensor):
        return outputs[0]
    return torch.cat(outputs, dim) if outputs[0].dim() else torch.stack(outputs)


def _data_parallel_forward(self: nn.DataParallel, *args: Any, **kwargs: Any) -> Any:
    """Run each GPU's share of the batch in turn, since one simulated GPU stands for them all."""
    batched = [leaf for leaf in torch_private.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.dim()]
    count = len(batched[0].chunk(len(self.device_ids), self.dim)) if batched else 1
    outputs = []
    for index in range(count):
        share = functools.partial(_share, index=index, count=count, dim=self.dim)
        share_args, share_kwargs = torch_private.map_tensors(share, (args, kwargs))
        outputs.append(self.module(*share_args, **share_kwargs))
    if len(self.device_ids) == 1:
        return outputs[0]
    return torch_private.map_trees(functools.partial(_gather, self.dim), *outputs)


def install() -> None:
    """Let those classes work on the simulated device."""
    tensor: Any = Tensor
    tensor.pin_memory, tensor.is_pinned = _pin_memory, _is_pinned
    data_parallel: Any = nn.DataParallel
    data_parallel.forward = _data_parallel_forward
    _let_ddp_find_unused_parameters()
