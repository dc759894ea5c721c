"""Operators that torch has only for GPUs: products with a wider result, SyncBatchNorm's, and recurrent cells."""

import functools
from typing import Any

import torch
from torch import Tensor

from clipcheck.sim import device


def _product(name: str, *args: Any, out: Tensor | None = None, **scalars: Any) -> Tensor:
    """Multiply in the dtype of the result, which is the last argument."""
    *tensors, dtype = args
    wide = torch.promote_types(dtype, torch.float32)
    result = getattr(torch, name)(*(tensor.to(wide) for tensor in tensors), **scalars).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(1, -1, *[1] * (like.dim() - 2))


def _other_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _batch_norm_stats(inputs: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(inputs), _other_dims(inputs), correction=0)
    return mean, (variance + eps).rsqrt()


def _batch_norm_gather_stats(
    inputs: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum()
    shares = (counts / total).view(-1, 1)
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_deviations**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, value in ((running_mean, mean), (running_variance, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _batch_norm_elemt(
    inputs: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_deviation: Tensor, eps: float
) -> Tensor:
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    result = (inputs - _by_channel(mean, inputs)) * _by_channel(scale, inputs)
    return (result if bias is None else result + _by_channel(bias, inputs)).to(inputs.dtype)


def _batch_norm_backward_reduce(
    gradient: Tensor, inputs: Tensor, mean: Tensor, inverse_deviation: Tensor, weight: Tensor | None, *_: bool
) -> tuple[Tensor, ...]:
    total = _wide(gradient).sum(_other_dims(inputs))
    centred_total = (gradient * (inputs - _by_channel(mean, inputs))).sum(_other_dims(inputs))
    dtype = total.dtype if weight is None else weight.dtype
    return total, centred_total, (centred_total * inverse_deviation).to(dtype), total.to(dtype, copy=True)


def _batch_norm_backward_elemt(
    gradient: Tensor,
    inputs: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centred_total: Tensor,
    counts: Tensor,
) -> Tensor:
    slope = _by_channel(inverse_deviation**2 * centred_total / counts.sum(), inputs)
    centred = gradient - _by_channel(total / counts.sum(), inputs) - (inputs - _by_channel(mean, inputs)) * slope
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    return (centred * _by_channel(scale, inputs)).to(inputs.dtype)


def _with_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _with_bias(from_input, input_bias) + _with_bias(from_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _with_bias(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _with_bias(from_hidden, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (hidden - new), new


def install() -> None:
    """Give the device these operators. The cells are written in operators that autograd can follow."""
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        for overload in ("dtype", "dtype_out"):
            device.register(f"{name}.{overload}", functools.partial(_product, name))
    device.register("batch_norm_stats", _batch_norm_stats)
    device.register("batch_norm_gather_stats_with_counts", _batch_norm_gather_stats)
    device.register("batch_norm_elemt", _batch_norm_elemt)
    device.register("batch_norm_backward_reduce", _batch_norm_backward_reduce)
    device.register("batch_norm_backward_elemt", _batch_norm_backward_elemt)
    device.register("_thnn_fused_lstm_cell", _lstm_cell, f"Autograd{device.KEY}")
    device.register("_thnn_fused_gru_cell", _gru_cell, f"Autograd{device.KEY}")
