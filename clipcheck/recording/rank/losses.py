"""Reads the weight of each token or sample off the gradient that enters one of torch's loss functions.

No saved tensor is unpacked, since under activation checkpointing that would run a forward pass.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from clipcheck import torch_private
from clipcheck.capture.tensors import dtype_name, has_values
from clipcheck.core.floats import ROUNDOFFS
from clipcheck.core.recording_format import CROSS_ENTROPY, UNREAD_LOSS, LossTerm

Reader = Callable[[Sequence[Tensor | None]], LossTerm | None]

_ELEMENTWISE = ("MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "SoftMarginLoss")
_FUSED = {"_VocabParallelCrossEntropy": 1, "ChunkedLogProbFunction": -1}
"""Megatron's function gives each token's loss, and TRL's its log-probability."""
_UNREAD = ("CompiledFunction", "MeanBackward0", "NllLoss")
"""The gradient of such a node's scalar result shows the weight of a whole loss, though not of its tokens."""
_MEAN = 1
_EVEN_ROUNDINGS = 8


def digest_of(data: bytes) -> int:
    """Return a short hash."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest())


def loss_readers(nodes: Sequence[Any]) -> list[tuple[Any, Reader]]:
    """Return the nodes of a graph's losses in the order in which they were made, each with what reads its gradient."""
    readers = list(_cross_entropies(nodes))
    for node in nodes:
        if node.name().startswith(_ELEMENTWISE):
            readers.append((node, functools.partial(_read_elementwise, node.name(), *_reduction(node))))
        elif sign := _FUSED.get(node.name().removesuffix("Backward")):
            readers.append((node, functools.partial(_read_fused, sign)))
    readers.sort(key=lambda reader: torch_private.sequence_number_of(reader[0]))
    if readers:
        return readers
    unread = sorted(filter(_is_unread_loss, nodes), key=torch_private.sequence_number_of)
    return [(node, read_whole_loss) for node in unread[-1:]]


def whole_means(nodes: Sequence[Any]) -> list[Any]:
    """Return the nodes that take the mean of a whole tensor, in the order in which they were made."""
    means = [node for node in nodes if node.name() == "MeanBackward0" and _is_unread_loss(node)]
    return sorted(means, key=torch_private.sequence_number_of)


def _cross_entropies(nodes: Sequence[Any]) -> Iterator[tuple[Any, Reader]]:
    """Those with the most classes are the loss. A router has a softmax too."""
    softmaxes = []
    for node in nodes:
        if node.name().startswith("LogSoftmax") and (shape := torch_private.forward_results(node)[0].shape):
            dim = torch_private.softmax_dim(node)
            softmaxes.append((shape[dim], dim, node))
    most = max((classes for classes, _, _ in softmaxes), default=0)
    for classes, dim, node in softmaxes:
        if classes == most:
            yield node, functools.partial(_read_cross_entropy, dim)


def _input_size(node: Any) -> int:
    source, index = next(edge for edge in node.next_functions if edge[0] is not None)
    return math.prod(torch_private.forward_results(source)[index].shape)


def _reduction(node: Any) -> tuple[int, int]:
    return torch_private.loss_reduction(node), _input_size(node)


def _is_unread_loss(node: Any) -> bool:
    name = node.name()
    if not (name.startswith(_UNREAD) or "CrossEntropy" in name) or (name == "MeanBackward0" and _input_size(node) == 1):
        return False
    return any(not result.shape for result in torch_private.forward_results(node))


def _local(gradient: Tensor | None) -> Tensor | None:
    values = None if gradient is None else torch_private.awaited(torch_private.local(gradient)).detach()
    return values if values is not None and has_values(values) and values.numel() else None


def _term(kind: str, weights: Tensor, dtype: str) -> LossTerm:
    """Return the term that gives its tokens these weights. A masked token has none."""
    weights = weights.to("cpu", torch.float64)
    weights = weights[weights != 0]
    if not weights.numel():
        return LossTerm(kind, dtype, 0.0, 0.0, 0)
    lowest, highest = float(weights.min()), float(weights.max())
    is_even = lowest > 0 and highest <= lowest * (1 + _EVEN_ROUNDINGS * max(ROUNDOFFS.get(dtype, 0.0), 1e-6))
    return LossTerm(kind, dtype, highest, float(weights.sum()), weights.numel() if is_even else None)


def _read_cross_entropy(dim: int, gradients: Sequence[Tensor | None]) -> LossTerm | None:
    """The gradient of a token's log-probabilities adds up to minus its weight, with smoothed labels too."""
    gradient, values = gradients[0], _local(gradients[0])
    if values is None or (isinstance(gradient, DTensor) and values.shape[dim] != gradient.shape[dim]):
        return None  # with the classes split over ranks, torch passes on the gradient of the logits
    weights = -values.sum(dim, dtype=torch.promote_types(values.dtype, torch.float32))
    targets = digest_of(values.argmin(dim).cpu().numpy().tobytes())
    return dataclasses.replace(
        _term(CROSS_ENTROPY, weights, dtype_name(values)), targets=targets, classes=values.shape[dim]
    )


def _read_fused(sign: int, gradients: Sequence[Tensor | None]) -> LossTerm | None:
    values = _local(gradients[0])
    return None if values is None else _term(CROSS_ENTROPY, sign * values, dtype_name(values))


def _read_elementwise(kind: str, reduction: int, size: int, gradients: Sequence[Tensor | None]) -> LossTerm | None:
    if (values := _local(gradients[0])) is None:
        return None
    if not reduction:
        return _term(kind, values, dtype_name(values))
    weight = float(values) / (max(size, 1) if reduction == _MEAN else 1)
    return LossTerm(kind, dtype_name(values), weight, weight * size, size if weight > 0 else None)


def read_whole_loss(gradients: Sequence[Tensor | None]) -> LossTerm | None:
    """Return the weight of a scalar, as a term whose tokens cannot be seen."""
    for values in map(_local, gradients):
        if values is not None and not values.ndim and (total := float(values)):
            return LossTerm(UNREAD_LOSS, dtype_name(values), total, total, None)
    return None
