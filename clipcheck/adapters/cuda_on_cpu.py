"""Provides the one kind of shim that adapters may use: where there is no GPU, "cuda" means the CPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def _on_cpu(value: Any) -> Any:
    is_cuda = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
    return torch.device("cpu") if is_cuda else value


class _CudaDevicesOnCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.cuda:
            return args[0]
        return function(*map(_on_cpu, args), **{key: _on_cpu(value) for key, value in (kwargs or {}).items()})


@contextlib.contextmanager
def cuda_on_cpu(device: str) -> Iterator[None]:
    """Keep tensors that are made on, or moved to, a CUDA device on the CPU. On a GPU this does nothing."""
    with _CudaDevicesOnCpu() if device == "cpu" else contextlib.nullcontext():
        yield
