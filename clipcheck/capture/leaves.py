"""Finds which parameters a leaf of the autograd graph stands for, and where the gradient that it is given lies.

A leaf is usually the parameter itself. Under FSDP2 it is an unsharded copy, and under FSDP1 a flat tensor of many.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from clipcheck import torch_private
from clipcheck.capture import positions
from clipcheck.capture.heap import Heap
from clipcheck.capture.parameters import Parameters
from clipcheck.capture.tensors import dtype_name, placement_of, term_weight
from clipcheck.core.geometry import REPLICATE, Place, box_shape
from clipcheck.core.pieces import Piece

Address = tuple[int, int]
"""The `id` of a holder's tensor, and which of its pieces is meant."""


class LeafPiece(NamedTuple):
    """One parameter's share of the gradient that a leaf is given."""

    address: Address
    piece: Piece
    """Where the values lie. It has no name."""
    values: Tensor
    scale: float = 1.0
    """The weight of a Partial term that is averaged."""
    kept: Piece | None = None
    """The shard that this rank keeps once the gradient is reduced, if data parallelism shards it."""

    def kept_values(self) -> Tensor | None:
        """Return the values that lie in the kept shard, if a view can show them."""
        piece, kept = self.piece, self.kept
        if kept is None or not kept.size or kept.shape != piece.shape:
            return None
        if kept.runs == piece.runs:
            return self.values.reshape(-1)[kept.span[0] : kept.span[1]]
        if any(len(runs) != 1 for runs in (*piece.runs, *kept.runs)) or self.values.shape != box_shape(piece.runs):
            return None
        window = []
        for ((first, _),), ((start, stop),) in zip(piece.runs, kept.runs, strict=True):
            window.append(slice(start - first, stop - first))
        values = self.values[tuple(window)]
        return values if values.numel() == kept.size else None


def _whole(shape: tuple[int, ...], gradient: Tensor) -> Piece:
    return positions.plain_piece("", shape, dtype_name(gradient))


def _values(gradient: Tensor) -> Tensor:
    values = torch_private.awaited(torch_private.local(gradient)).detach()
    return values.to_dense() if values.is_sparse else values


class Leaves:
    """Knows the leaves of one step. It is made for each, since wrappers may replace parameters between steps."""

    def __init__(self, heap: Heap, find_parameters: Callable[[], Parameters]) -> None:
        self._heap, self._find_parameters = heap, find_parameters
        self._sharded: dict[int, tuple[Tensor, Tensor]] = {}
        """By a leaf's `id`: the leaf, and the parameter that an optimizer sees of it."""

    @functools.cached_property
    def _parameters(self) -> Parameters:
        return self._find_parameters()

    @functools.cached_property
    def _fragments(self) -> dict[str, Piece]:
        """The shards that ZeRO or a distributed optimizer keeps on this rank, by name."""
        engines = (holder for holder in self._parameters if holder.is_master or holder.stored is not None)
        return {piece.name: piece for holder in engines for piece in holder.pieces if piece.axes[:1] == ("dp",)}

    def is_parameter(self, leaf: Tensor) -> bool:
        """Return whether a leaf is trained. Others are inputs, or activations that enter a stage or a checkpoint."""
        if not leaf.is_floating_point():
            return False
        return isinstance(leaf, nn.Parameter) or bool(self._parameters.of([leaf]))

    def note(self, leaves: list[Tensor]) -> None:
        """Call this with the leaves of a graph, before its backward pass."""
        if all(id(leaf) in self._sharded for leaf in leaves):
            return
        self._sharded |= {id(leaf): (leaf, leaf) for leaf in leaves if id(leaf) not in self._sharded}
        for model in self._heap.instances(nn.Module):
            for module in nn.Module.modules(model):
                if isinstance(module, FSDPModule):
                    for unsharded, sharded in torch_private.fully_shard_parameters(module):
                        self._sharded[id(unsharded)] = unsharded, sharded

    def pieces(self, leaf: Tensor, gradient: Tensor) -> Iterator[LeafPiece]:
        """Yield each parameter's share of a leaf's gradient."""
        if torch_private.is_flat_parameter(leaf):
            yield from _flat_pieces(leaf, gradient)
            return
        _, parameter = self._sharded[id(leaf)]
        piece, kept = _whole(tuple(gradient.shape), gradient), None
        if isinstance(parameter, DTensor) and parameter is not leaf:
            kept = positions.of_dtensor(piece, parameter)
        if isinstance(gradient, DTensor):
            piece = positions.of_dtensor(piece, gradient)
        elif isinstance(parameter, DTensor):  # FSDP's axes come first, and a further one may still split it
            axes = placement_of(parameter).axes
            for count in range(len(axes), -1, -1):
                gathered = _gathered(parameter, dict.fromkeys(axes[:count], REPLICATE), gradient)
                if box_shape(gathered.runs) == gradient.shape:
                    piece = gathered
                    break
        elif parameter is leaf and (holders := self._parameters.of([leaf])):
            kept = self._fragments.get(holders[0].piece.name)
            if holders[0].stored is None and holders[0].piece.size == gradient.numel():
                piece = dataclasses.replace(holders[0].piece, dtype=piece.dtype)
        yield LeafPiece((id(parameter), 0), piece, _values(gradient), term_weight(gradient), kept)

    def gathered_pieces(self, leaf: DTensor, gradient: DTensor) -> Iterator[LeafPiece]:
        """Yield the gradient of a parameter that the graph gathers, as SimpleFSDP's does, before it is reduced."""
        given, places = placement_of(gradient), {}
        for axis, place in zip(given.axes, given.places, strict=True):
            places[axis] = REPLICATE if place.is_partial else place
        piece, values = _gathered(leaf, places, gradient), _values(gradient)
        if box_shape(piece.runs) == values.shape:
            yield LeafPiece((id(leaf), 0), piece, values, kept=positions.of_dtensor(piece, leaf))


def _gathered(parameter: DTensor, places: Mapping[str, Place], gradient: Tensor) -> Piece:
    """Return this rank's piece of a parameter, once it has other placements along some axes."""
    shards, mesh = placement_of(parameter), parameter.device_mesh
    cuts = []
    for axis, place, size, index in zip(
        shards.axes, shards.places, mesh.shape, mesh.get_coordinate() or (), strict=True
    ):
        cuts.append((axis, places.get(axis, place), size, index))
    whole = _whole(tuple(parameter.shape), gradient)
    return positions.split(whole, whole.shape, cuts, whole.mesh)


def _flat_pieces(flat: Tensor, gradient: Tensor) -> Iterator[LeafPiece]:
    contents = zip(torch_private.flat_contents(flat), torch_private.unsharded_offsets(flat), strict=True)
    for index, ((original, _, shape, strides, start, _, count), offset) in enumerate(contents):
        if strides == torch.empty(shape, device="meta").stride():  # other shards have no known place
            piece, size = _whole(shape, gradient), math.prod(shape)
            address = (id(flat), index) if original is None else (id(original), 0)
            kept = dataclasses.replace(piece, span=(start, start + count))
            yield LeafPiece(address, piece, gradient.detach()[offset : offset + size], kept=kept)
