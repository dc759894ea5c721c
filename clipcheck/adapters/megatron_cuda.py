"""Stands in for the parts of CUDA that Megatron's training step calls, and for one kernel of Apex's."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self
from unittest import mock

import torch
from megatron.core.fusions import fused_layer_norm
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from torch import Tensor
from torch.overrides import TorchFunctionMode

from clipcheck.adapters.cuda_on_cpu import cuda_on_cpu
from clipcheck.adapters.megatron import CudaTypeNames

SHIM = (
    'without a GPU, "cuda" means the CPU, in the names of types too, its streams do nothing, it has no random state, '
    "and where Megatron asks, a tensor counts as on the GPU until it is pinned; "
    "without Apex, torch's layer_norm stands in for the CUDA kernel that Megatron's FusedLayerNorm calls"
)


class _Idle:
    """Stands for a stream or an event. On the CPU, all that either could wait for is already done."""

    def _do_nothing(self, *args: Any) -> None:
        pass

    wait = wait_stream = synchronize = _do_nothing

    def record_event(self) -> Self:
        return self


_ONLY_STREAM = _Idle()


class _LayerNormKernel:
    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor, shape: Sequence[int], eps: float) -> Tensor:
        return torch.nn.functional.layer_norm(x, shape, weight, bias, eps)

    apply = forward


class _PinnedIsHost(TorchFunctionMode):
    """Lets every tensor pass for one on a GPU, until it is pinned."""

    def __init__(self) -> None:
        super().__init__()
        self._pinned: set[Tensor] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.pin_memory:
            self._pinned.add(args[0])
            return args[0]
        if getattr(function, "__self__", None) is Tensor.is_cuda:
            return args[0] not in self._pinned
        return function(*args, **(kwargs or {}))


def offloadable(device: str) -> contextlib.AbstractContextManager:
    """Let an optimizer that is made in this block find weights to offload. It takes only those that are on a GPU."""
    return _PinnedIsHost() if device == "cpu" else contextlib.nullcontext()


def _move_to_host(*args: Any, **kwargs: Any) -> Any:
    """The dispatcher's counts become arrays on their way from a GPU, and only then."""
    with _PinnedIsHost():
        return moe_utils.maybe_move_tensor_to_cpu(*args, **kwargs)


@contextlib.contextmanager
def stand_ins(device: str) -> Iterator[None]:
    """Let Megatron's layers, schedules and optimizers run on this device."""
    with contextlib.ExitStack() as stack:
        if not fused_layer_norm.HAVE_FUSED_LAYER_NORM:
            kernel: dict[str, Any] = {"HAVE_FUSED_LAYER_NORM": True, "FusedLayerNormAffineFunction": _LayerNormKernel}
            stack.enter_context(mock.patch.multiple(fused_layer_norm, create=True, **kernel))
        if device == "cpu":
            streams = dict.fromkeys(("Stream", "current_stream", "default_stream"), lambda device=None: _ONLY_STREAM)
            cuda: dict[str, Any] = {
                "current_device": lambda: "cpu",
                "synchronize": lambda device=None: None,
                **streams,
                "stream": contextlib.nullcontext,
            }
            no_state: Any = dict.fromkeys(("_get_cuda_rng_state", "_set_cuda_rng_state"), lambda *args, **kwargs: None)
            stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
            stack.enter_context(mock.patch.multiple(random, **no_state))
            stack.enter_context(mock.patch.object(token_dispatcher, "maybe_move_tensor_to_cpu", _move_to_host))
            stack.enter_context(cuda_on_cpu(device))
            stack.enter_context(CudaTypeNames())
        yield
