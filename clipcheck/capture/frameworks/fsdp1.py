"""Reads how FSDP1 has laid parameters out, which its plain tensors do not say themselves."""

import dataclasses
import gc
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from clipcheck import torch_private
from clipcheck.capture import positions
from clipcheck.capture.holders import Slot
from clipcheck.capture.tensors import axis_names
from clipcheck.core.pieces import Piece


class FlatPiece(NamedTuple):
    """This rank's elements of a parameter that FSDP1 has flattened."""

    name: str
    """Within the module that FSDP wraps."""
    shape: tuple[int, ...]
    """Of the whole parameter."""
    strides: tuple[int, ...]
    span: range
    """Where the elements lie in the whole parameter's memory."""
    window: slice | None
    """Where they lie in the flat parameter. None under `use_orig_params`, where they are a tensor of their own."""
    split_over: DeviceMesh | None
    outer_mesh: DeviceMesh | None
    """The mesh that FSDP was given or, failing that, the one of its replicas."""

    def of(self, whole: Tensor) -> Tensor:
        """Return the same elements of an unsharded tensor."""
        order = sorted(range(whole.ndim), key=lambda dim: -self.strides[dim])
        return whole.permute(order).reshape(-1)[self.span.start : self.span.stop]


def find_units(modules: Iterable[nn.Module], parameters: Iterable[Tensor]) -> list[FSDP]:
    """Return the FSDP1 modules that manage these parameters. One that is not among `modules` is searched for."""
    wanted = {id(parameter) for parameter in parameters if torch_private.is_flattened(parameter)}
    units = [module for module in modules if isinstance(module, FSDP)]
    if wanted <= {key for unit in units for key in _managed(unit)}:
        return units
    others = [each for each in gc.get_objects() if issubclass(type(each), FSDP) and each not in units]
    return units + [unit for unit in others if hasattr(unit, "compute_device") and wanted & _managed(unit)]


def _managed(unit: FSDP) -> set[int]:
    flat, _ = torch_private.fsdp1_flat_parameter(unit)
    if flat is None:
        return set()
    return {id(flat if original is None else original) for original, *_ in torch_private.flat_contents(flat)}


def find_pieces(units: Sequence[FSDP]) -> dict[int, list[FlatPiece]]:
    """Return the pieces that each tensor holds, by its `id`. A flat parameter holds several."""
    pieces: dict[int, list[FlatPiece]] = {}
    meshes: dict[tuple[object, ...], tuple[DeviceMesh, DeviceMesh | None]] = {}
    for unit in units:
        flat, is_sharded = torch_private.fsdp1_flat_parameter(unit)
        if flat is None:
            continue
        key = (unit.process_group, *torch_private.fsdp1_replication(unit))
        if key not in meshes:
            meshes[key] = _meshes(unit)
        shards, outer = meshes[key]
        for original, name, shape, strides, start, offset, count in torch_private.flat_contents(flat):
            window = slice(offset, offset + count) if original is None else None
            span, split_over = range(start, start + count), shards if is_sharded else None
            piece = FlatPiece(name, shape, strides, span, window, split_over, outer)
            pieces.setdefault(id(flat if original is None else original), []).append(piece)
    return pieces


def _meshes(unit: FSDP) -> tuple[DeviceMesh, DeviceMesh | None]:
    """Return a unit's `split_over` and `outer_mesh`. Making a mesh from a group needs no collective."""
    given, replicas = torch_private.fsdp1_replication(unit)
    assert unit.compute_device is not None and unit.process_group is not None
    device, outer, axis = unit.compute_device.type, given, "fsdp"
    if given is not None:
        axis = axis_names(given)[0 if replicas is None else 1]
    elif replicas is not None:
        outer = DeviceMesh.from_group(replicas, device, mesh_dim_names=("replicate",))
    return DeviceMesh.from_group(unit.process_group, device, mesh_dim_names=(axis,)), outer


class FlatParameters:
    """The pieces of the parameters that FSDP1 has flattened."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        units = [module for module in modules if isinstance(module, FSDP)]
        self.pieces = find_pieces(units)
        meshes = (mesh for own in self.pieces.values() for each in own for mesh in (each.outer_mesh, each.split_over))
        self.meshes = list({id(mesh): mesh for mesh in meshes if mesh is not None}.values())

    @staticmethod
    def slot(piece: Piece, own: FlatPiece) -> Slot:
        """Return where a flattened parameter lies. `piece` is the whole of it."""
        offset = None if own.window is None else own.window.start
        if own.strides != torch.empty(own.shape, device="meta").stride():  # its shards follow the order in memory
            unknown = positions.plain_piece(piece.name, [len(own.span)], piece.dtype)
            return Slot(dataclasses.replace(unknown, order=piece.order), offset)
        if own.split_over is not None:
            mesh = positions.mesh_key(own.split_over.mesh.tolist())
            piece = positions.fragment(piece, own.span.start, len(own.span), axis_names(own.split_over)[0], mesh)
        return Slot(piece, offset)
