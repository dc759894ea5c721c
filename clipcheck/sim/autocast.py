"""Makes `torch.autocast("cuda")` cast on the simulated device as it does on a GPU.

The installed torch says which operators CUDA's autocast touches. Those that are not named here run in fp32.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from clipcheck import torch_private
from clipcheck.sim import device
from clipcheck.sim.device import KEY, NAME

_KEY = f"Autocast{KEY}"
_IN_16_BITS = {
    *("addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "chain_matmul", "einsum", "linear", "matmul", "mm", "mv"),
    *("linalg_multi_dot", "linalg_vecdot", "prelu"),
    *("_convolution", "convolution", "conv1d", "conv2d", "conv3d", "conv_tbc"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cudnn_convolution", "cudnn_convolution_transpose"),
    *("_thnn_fused_gru_cell", "_thnn_fused_lstm_cell", "gru_cell", "lstm_cell", "rnn_relu_cell", "rnn_tanh_cell"),
    *("_scaled_dot_product_flash_attention", "scaled_dot_product_attention"),
}
_IN_THE_WIDEST_DTYPE = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sampler", "index_put"),
    *("scatter_add", "tensordot"),
}
_TAKE_A_DEVICE_TYPE = ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype")


def _is_eligible(value: Any) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
    return is_float and value.device.type == NAME


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


def _dtype_for(name: str, args: tuple[Any, ...]) -> torch.dtype:
    if name in _IN_16_BITS:
        return torch.get_autocast_dtype(NAME)
    if name in _IN_THE_WIDEST_DTYPE:
        dtypes = {leaf.dtype for leaf in torch_private.tree_leaves(args) if _is_eligible(leaf)}
        return torch.float32 if torch.float32 in dtypes else torch.get_autocast_dtype(NAME)
    return torch.float32


def _run(overload: str, *args: Any, **kwargs: Any) -> Any:
    name = overload.partition(".")[0]
    if name == "binary_cross_entropy":
        raise RuntimeError("torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.")
    with torch_private.without_torch_function(), torch_private.without_dispatch_key(_KEY):
        dtype = _dtype_for(name, args)
        named = {key: _cast(value, dtype) for key, value in kwargs.items()}
        return torch_private.aten_operator(overload)(*_cast(args, dtype), **named)


def _for_the_simulated_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """These functions take "cuda" as their first argument, or mean it where they are given no device type."""

    @functools.wraps(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        if "device_type" in kwargs:
            args = (kwargs.pop("device_type"), *args)
        if not args or not isinstance(args[0], str):
            args = ("cuda", *args)
        return function(NAME if args[0] == "cuda" else args[0], *args[1:], **kwargs)

    return translated


def install() -> None:
    """Give the device CUDA's casts, and let "cuda" switch them on and off."""
    torch_private.set_fallback(_KEY, torch.library.fallthrough_kernel)
    for qualified in torch_private.operators_with_kernels("AutocastCUDA"):
        namespace, _, overload = qualified.partition("::")
        if namespace == "aten":
            device.register(overload, functools.partial(_run, overload), _KEY)
    for name in _TAKE_A_DEVICE_TYPE:
        setattr(torch, name, _for_the_simulated_device(getattr(torch, name)))
    vars(torch).update(get_autocast_gpu_dtype=lambda: torch.get_autocast_dtype(NAME))
    torch.set_autocast_dtype(NAME, torch.float16)
