"""Finds where a rank's tensor lies in the whole parameter, from what the tensor or the user says."""

import dataclasses
import fnmatch
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial

from clipcheck.capture.heap import is_a
from clipcheck.capture.tensors import axis_names, dtype_name, own_rank, part_of, placement_of, ranks_on
from clipcheck.core.declarations import Declarations
from clipcheck.core.floats import FORMATS
from clipcheck.core.geometry import Box, Place, PlaceKind, box_shape, coordinates, cut, shard, whole_box
from clipcheck.core.param_layout import Placement
from clipcheck.core.pieces import Piece
from clipcheck.torch_private import local, root_mesh, unwrapped

Axes = dict[str, tuple[int, int]]
"""This rank's index along each axis, and the size of that axis."""
STAGE = "stage"
"""The mesh key of a tensor whose position is known throughout its pipeline stage."""


def plain_piece(name: str, shape: Sequence[int], dtype: str) -> Piece:
    """Return a tensor that says nothing of any other rank."""
    return Piece(name, tuple(shape), dtype, whole_box(shape), (0, math.prod(shape)), f"rank {own_rank()}")


def unplaced(piece: Piece, shape: Sequence[int]) -> Piece:
    """Return a piece as a tensor of this shape, whose place in the whole parameter is not known."""
    return dataclasses.replace(plain_piece(piece.name, shape, piece.dtype), order=piece.order)


def mesh_key(ranks: Sequence[int]) -> str:
    """Return the mesh key of a tensor that lies on these ranks."""
    return f"{len(ranks)} ranks from {min(ranks)}"


def group_key(group: dist.ProcessGroup | None) -> str:
    """Return the mesh key of a tensor that lies on a process group."""
    return mesh_key(dist.get_process_group_ranks(group or dist.group.WORLD))


def fragments_key(piece: Piece, group: Any) -> str:
    """Return the mesh key of a piece's fragments: a tensor-parallel shard keeps its own, others take the group's."""
    is_placed = piece.mesh == STAGE or piece.size < math.prod(piece.shape)
    return piece.mesh if is_placed else group_key(group)


def along(group: Any) -> tuple[int, int]:
    """Return this rank's index in a process group, and the group's size."""
    return dist.get_rank(group), dist.get_world_size(group)


def split(piece: Piece, shape: tuple[int, ...], cuts: Sequence[tuple[str, Place, int, int]], mesh: str) -> Piece:
    """Return the piece as a part of a whole. Each cut is an axis, a placement, the axis's size and our index."""
    placement = Placement(tuple(axis for axis, *_ in cuts), tuple(place for _, place, *_ in cuts))
    return _in_box(piece, shape, cut(shape, [of_axis[1:] for of_axis in cuts]), placement, mesh)


def _in_box(piece: Piece, shape: tuple[int, ...], box: Box, placement: Placement, mesh: str) -> Piece:
    span, places = (0, math.prod(box_shape(box))), tuple(map(_as_written, placement.places))
    return dataclasses.replace(piece, shape=shape, runs=box, span=span, mesh=mesh, axes=placement.axes, places=places)


def fragment(piece: Piece, start: int, count: int, axis: str, mesh: str) -> Piece:
    """Return consecutive elements of a piece that has been flattened and split over an axis."""
    axes, places = (axis, *piece.axes), (_as_written(shard(0)), *piece.places)
    return dataclasses.replace(piece, span=(start, start + count), mesh=mesh, axes=axes, places=places)


def fused_shard(dim: int, tensors: int) -> Place:
    """Return the placement of several tensors that lie side by side along a dim, and are each split by themselves."""
    return Place("_StridedShard", dim, tensors) if tensors > 1 else shard(dim)


def of_dtensor(piece: Piece, tensor: DTensor) -> Piece:
    """Return where a DTensor lies. If its placements do not account for its local shape, that is left unknown."""
    part, mesh = part_of(tensor), mesh_key(ranks_on(tensor.device_mesh).ravel().tolist())
    placed = _in_box(piece, tuple(tensor.shape), part.box or (), placement_of(tensor), mesh)
    is_sum = all(place.reduce_op in ("sum", "avg") for place in tensor.placements if isinstance(place, Partial))
    fits = box_shape(placed.runs) == part.shape or placed.size == part.size == 0
    if not (is_sum and fits):
        return dataclasses.replace(unplaced(piece, part.shape), aliases=piece.aliases)
    return dataclasses.replace(placed, is_dtensor=True, team=min(part.team) if len(part.team) > 1 else None)


def is_on_this_rank(tensor: Tensor) -> bool:
    """Return False for a DTensor whose mesh leaves this rank out, and for a tensor whose elements are no plain floats.

    Those are frozen weights in 8 or 4 bits, which may be packed into another dtype, and torchrec's ShardedTensors.
    """
    if is_a(tensor, "ShardedTensor") or hasattr(tensor, "quant_state"):
        return False
    if isinstance(tensor, DTensor) and tensor.device_mesh.get_coordinate() is None:
        return False
    is_packed = hasattr(unwrapped(local(tensor)), "__tensor_flatten__")
    return dtype_name(tensor) in FORMATS and not is_packed and not tensor.is_meta


def mesh_axes(meshes: Sequence[DeviceMesh]) -> Axes:
    """Return the axes of some meshes, and of those that they were cut from. Of two with one name, the first counts."""
    distinct = {id(mesh): mesh for mesh in meshes}.values()
    axes: Axes = {}
    for mesh in (*distinct, *map(root_mesh, distinct)):
        for axis, index, size in zip(axis_names(mesh), mesh.get_coordinate() or (), mesh.shape, strict=False):
            axes.setdefault(axis, (int(index), int(size)))
    return axes


class Declared:
    """Applies what the user has declared to this rank."""

    def __init__(self, declarations: Declarations, job_axes: Axes, world_size: int) -> None:
        self._declarations = declarations
        self.axes = dict(job_axes)
        self.notes: list[str] = []
        mesh = declarations.mesh
        if mesh and math.prod(mesh.values()) == world_size:
            indices = coordinates(tuple(mesh.items()), own_rank())
            self.axes = {axis: (indices[axis], size) for axis, size in mesh.items()}
            self.axes |= {axis: position for axis, position in job_axes.items() if axis not in mesh}
        elif mesh and world_size > 1:
            self.notes.append(f"The declared mesh has {math.prod(mesh.values())} ranks, and the job {world_size}.")
        wanted = {rule.axis for rule in declarations.shard}.union(*(rule.where for rule in declarations.rename))
        if world_size > 1 and (missing := sorted(wanted - self.axes.keys())):
            self.notes.append(f"The job has no axis `{missing[0]}`, so what is declared of it was not applied.")

    def name(self, name: str) -> str:
        """Return the name under the first rule that matches it."""
        for rule in self._declarations.rename:
            if _is_at(self.axes, rule.where) and re.search(rule.pattern, name):
                return re.sub(rule.pattern, rule.to, name, count=1)
        return name

    def place(self, piece: Piece) -> Piece:
        """Return a plain tensor as the shard that it is declared to be, if it is."""
        shape, cuts = list(piece.shape), []
        for rule in self._declarations.shard:
            if rule.axis not in self.axes or not fnmatch.fnmatchcase(piece.name, rule.names):
                continue
            if not -len(shape) <= rule.dim < len(shape):
                self.notes.append(f"`{piece.name}` has no dim {rule.dim}, so it was not taken for a shard.")
                return piece
            index, size = self.axes[rule.axis]
            shape[rule.dim] = rule.length or shape[rule.dim] * size
            cuts.append((rule.axis, fused_shard(rule.dim % len(shape), rule.fused), size, index))
        if not cuts:
            return piece
        placed = split(piece, tuple(shape), cuts, STAGE)
        if box_shape(placed.runs) != piece.shape:
            self.notes.append(f"`{piece.name}` does not have the size of the shard that is declared for it.")
            return piece
        return placed


def _is_at(axes: Axes, where: Mapping[str, int]) -> bool:
    return all(axis in axes and axes[axis][0] == index for axis, index in where.items())


def _as_written(place: Place) -> tuple[PlaceKind, int, int]:
    return place.kind, place.dim, place.split_factor
