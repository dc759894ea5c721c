"""Takes the exact inner products of this rank's gradients with those of an unsharded copy of the model."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from clipcheck.auditing.local_model import LocalModel
from clipcheck.capture import precision
from clipcheck.capture.chunks import Elements, Workspace
from clipcheck.capture.given_params import LocalParam
from clipcheck.capture.names import named_tensors
from clipcheck.capture.tensors import dtype_name, is_dense
from clipcheck.core.errors import InputError, suggest
from clipcheck.core.geometry import window
from clipcheck.torch_private import is_flattened


def find_counterparts(reference: Any, params: Sequence[LocalParam]) -> dict[LocalParam, Tensor]:
    """Return the reference's parameter for each of this rank's."""
    named = named_tensors(reference, "reference", aliases=True)
    if all(parameter.grad is None for parameter in named.values()):
        raise InputError("the reference has no gradients. Call backward() on it too, with the whole global batch.")
    counterparts = {}
    for param in params:
        name, shape = param.facts.name, param.shape
        whole = named.get(name)
        if whole is None:
            raise InputError(f"the reference has no {name}.{suggest(name, named)} Give Facts(name=...) to match them.")
        if isinstance(whole, DTensor) or is_flattened(whole) or whole is param.parameter:
            raise InputError(f"the reference's {name} is sharded, or is the model's own. Copy it before wrapping.")
        if not is_dense(whole if whole.grad is None else whole.grad):
            raise InputError(f"the reference's {name}, or its gradient, is not a dense tensor. Make it as the model's.")
        if whole.shape != shape and (param.flattened or not param.placement.is_plain_shard):
            raise InputError(
                f"{name} has shape {tuple(shape)}, but {tuple(whole.shape)} in the reference. "
                "If it is a shard, give it Facts(split_over=...)."
            )
        counterparts[param] = whole
    return counterparts


class Products(NamedTuple):
    """The inner products of one rank's expected elements, and of its difference from them."""

    expected_squared: float
    miss_times_expected: float
    miss_squared: float


class RankComparison(NamedTuple):
    """What one rank found for one parameter."""

    reference_length: float | None
    """None if the reference has no such gradient."""
    reference_size: int
    reference_dtype: str
    products: Products | None
    """None if there is nothing to compare. A plain shard has no known place, and is compared with zeros."""
    has_place: bool
    came_from_16_bits: bool | None


def _products(got: Elements | None, expected: Elements | None, workspace: Workspace) -> Products:
    """A gradient that is None counts as zeros."""
    sums = torch.zeros(3, dtype=torch.float64, device=workspace.device)
    present = got or expected
    assert present is not None
    for chunk in present.chunks():
        if expected is None:
            miss = workspace.load("wide", present.summed(chunk)).view(-1)
            sums[2] += miss @ miss
            continue
        right = workspace.load("wanted", expected.own(chunk)).view(-1)
        miss = -right if got is None else workspace.load("wide", got.summed(chunk)).view(-1).sub_(right)
        sums += torch.stack([right @ right, miss @ right, miss @ miss])
    return Products(*sums.tolist())


def compare_on_rank(model: LocalModel, name: str, whole: Tensor, ranks: int) -> RankComparison:
    """Set this rank's piece of a gradient beside the reference's. This is a collective if it is Partial."""
    param, length, expected = model.params[name], None, None
    if whole.grad is not None:
        grad = whole.grad.detach()
        length = math.sqrt(_products(Elements(grad, grad.device), None, model.workspace(grad.device)).miss_squared)
        if param.flattened is not None:
            expected = Elements(param.flattened.of(grad), param.device)
        elif param.part.box is not None:
            expected = Elements(grad[window(param.part.box)], param.device)
    got = model.loaded(name) if param.is_live else None
    products = _products(got, expected, model.workspace(param.device)) if got or expected else None
    has_place = param.flattened is not None or not param.placement.is_plain_shard
    # Autocast leaves the layers that have vectors for weights in fp32, so only matrices tell.
    is_short = precision.came_from_16_bits(got.tensor, ranks) if got and whole.ndim > 1 else None
    if is_short is False and whole.grad is not None:
        is_short = bool(precision.came_from_16_bits(whole.grad.detach()))
    return RankComparison(length, whole.numel(), dtype_name(whole), products, has_place, is_short)
