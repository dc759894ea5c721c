"""Stands in for the one kernel of Apex's that Megatron's layers call."""

import contextlib
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from megatron.core.fusions import fused_layer_norm
from torch import Tensor

SHIM = "without Apex, torch's layer_norm stands in for the CUDA kernel that Megatron's FusedLayerNorm calls"


class _LayerNormKernel:
    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor, shape: Sequence[int], eps: float) -> Tensor:
        return torch.nn.functional.layer_norm(x, shape, weight, bias, eps)

    apply = forward


def stand_in() -> contextlib.AbstractContextManager:
    """Return a context in which FusedLayerNorm works without Apex."""
    if fused_layer_norm.HAVE_FUSED_LAYER_NORM:
        return contextlib.nullcontext()
    kernel: dict[str, Any] = {"HAVE_FUSED_LAYER_NORM": True, "FusedLayerNormAffineFunction": _LayerNormKernel}
    return mock.patch.multiple(fused_layer_norm, create=True, **kernel)
