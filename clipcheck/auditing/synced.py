"""Compares the gradients, before any clipping, with those of an unsharded copy of the model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from clipcheck.auditing.channel import Channel
from clipcheck.auditing.chunks import Elements, Workspace
from clipcheck.auditing.local_params import LocalModel, LocalParam
from clipcheck.auditing.names import named_tensors
from clipcheck.capture.tensors import dtype_name
from clipcheck.core.errors import InputError, suggest
from clipcheck.core.floats import FORMATS, coarsest
from clipcheck.core.geometry import window
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.shards import Shard
from clipcheck.core.verdict import CheckName
from clipcheck.judge.tensors import MULTIPLE, Compared, compare_tensors


def find_counterparts(reference: Any, params: Sequence[LocalParam]) -> dict[LocalParam, Tensor]:
    """Return the reference's parameter for each of this rank's."""
    named = named_tensors(reference, "reference", aliases=True)
    if all(parameter.grad is None for parameter in named.values()):
        raise InputError("the reference has no gradients. Call backward() on it too, with the whole global batch.")
    found = {}
    for param in params:
        name, shape = param.facts.name, param.parameter.shape
        whole = named.get(name)
        if whole is None:
            raise InputError(f"the reference has no {name}.{suggest(name, named)} Give Facts(name=...) to match them.")
        if isinstance(whole, DTensor) or whole is param.parameter:
            raise InputError(f"the reference's {name} is sharded, or is the model's own. Copy it before wrapping.")
        if whole.shape != shape and not param.placement.is_plain_shard:
            raise InputError(
                f"{name} has shape {tuple(shape)}, but {tuple(whole.shape)} in the reference. "
                "If it is a shard, give it Facts(split_over=...)."
            )
        found[param] = whole
    return found


class _Products(NamedTuple):
    """The inner products of one rank's expected elements, and of its difference from them."""

    expected_squared: float
    miss_times_expected: float
    miss_squared: float

    def in_a_plane(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the elements and the expected ones as vectors of two elements, with their true lengths and angle."""
        length = math.sqrt(self.expected_squared)
        along = self.miss_times_expected / length if length else 0.0
        across = math.sqrt(max(self.miss_squared - along * along, 0.0))
        return np.array([length + along, across]), np.array([length, 0.0])


class _Comparison(NamedTuple):
    """What one rank found for one parameter."""

    reference_length: float
    reference_size: int
    reference_dtype: str
    products: _Products | None
    """None if there is nothing to compare. A plain shard has no known place, and is compared with zeros."""


def _products(got: Elements | None, expected: Elements | None, workspace: Workspace) -> _Products:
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
    return _Products(*sums.tolist())


def _compare(model: LocalModel, name: str, whole: Tensor) -> _Comparison:
    param, length, expected = model.params[name], 0.0, None
    if whole.grad is not None:
        grad = whole.grad.detach()
        length = math.sqrt(_products(Elements(grad, grad.device), None, model.workspace(grad.device)).miss_squared)
        if param.part.box is not None:
            expected = Elements(grad[window(param.part.box)], param.device)
    got = model.loaded(name) if param.is_live else None
    products = _products(got, expected, model.workspace(param.device)) if got or expected else None
    return _Comparison(length, whole.numel(), dtype_name(whole), products)


def _sketches(param: ParamLayout, products: Mapping[int, _Products]) -> list[Compared]:
    def shard(rank: int, values: np.ndarray) -> Shard:
        return Shard(param.name, (rank,), param.dtype, param.parts[rank], values)

    planes = {rank: each.in_a_plane() for rank, each in products.items()}
    return [(shard(rank, got), expected) for rank, (got, expected) in planes.items()]


def _lengths(param: ParamLayout, products: Mapping[int, _Products], reference_length: float) -> list[Compared]:
    """Plain shards have no known place in the whole, so only the length of all of them together is compared."""
    length = math.sqrt(sum(products[ranks[0]].miss_squared for ranks in param.copies()))
    parts = {rank: param.parts[rank]._replace(replica=()) for rank in products}
    shards = [Shard(param.name, (rank,), param.dtype, part, np.array([length])) for rank, part in parts.items()]
    return [(shard, np.array([reference_length])) for shard in shards]


class Synced:
    """The check `synced`, on the gradients that are loaded. Making one is a collective."""

    def __init__(
        self,
        channel: Channel,
        params: Sequence[ParamLayout],
        model: LocalModel,
        counterparts: Mapping[LocalParam, Tensor],
        rtol: float | None,
    ) -> None:
        own = {name: _compare(model, name, counterparts[param]) for name, param in model.params.items()}
        of_rank = channel.gather(own, dict[str, _Comparison])
        self._pairs: dict[str, list[Compared]] = {}
        lengths, sizes, dtypes = {}, {}, set()
        for param in params:
            found = {rank: each[param.name] for rank, each in enumerate(of_rank) if param.name in each}
            lengths[param.name], sizes[param.name], reference_dtype, _ = found[min(found)]
            products = {rank: each.products for rank, each in found.items() if each.products is not None}
            if not products:
                continue
            dtypes |= {param.dtype, reference_dtype}
            if param.placement.is_plain_shard:
                self._pairs[param.name] = _lengths(param, products, lengths[param.name])
            else:
                self._pairs[param.name] = _sketches(param, products)
        dtype = coarsest(dtypes & FORMATS.keys())
        self.rtol = math.sqrt(FORMATS[dtype].roundoff) if rtol is None else float(rtol)
        self.pairs = [pair for pairs in self._pairs.values() for pair in pairs]
        """Each rank's part of each gradient beside the reference's, as sketches."""
        # A gradient that is zero in theory, such as an attention key's bias, holds only its neighbours' rounding.
        noise = MULTIPLE * self.rtol**2 * math.hypot(*lengths.values()) / math.sqrt(max(1, sum(sizes.values())))
        allowed = {name: self.rtol * lengths[name] + noise * math.sqrt(sizes[name]) for name in self._pairs}
        self.verdict = compare_tensors(CheckName.SYNCED, self.pairs, lengths, allowed, dtype)

    def adds_up(self, name: str) -> bool:
        """Return whether a parameter's copies would give the reference's gradient if they were summed or averaged."""
        pairs = self._pairs.get(name, [])
        square = sum(expected[0] ** 2 for _, expected in pairs)
        mean = sum(shard.values[0] * expected[0] for shard, expected in pairs) / square if square else math.nan
        return any(math.isclose(mean * count, 1, rel_tol=self.rtol) for count in range(1, len(pairs) + 1))
