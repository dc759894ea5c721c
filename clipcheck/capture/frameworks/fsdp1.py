"""Reads how FSDP1 has laid parameters out, which its plain tensors do not say themselves."""

import gc
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from clipcheck import torch_private
from clipcheck.capture import positions
from clipcheck.capture.names import unwrapped_name
from clipcheck.capture.tensors import axis_names
from clipcheck.core.pieces import Piece


class Flattened(NamedTuple):
    """How FSDP1 has flattened one parameter, and which of its elements this rank has."""

    name: str
    """Within the module that FSDP wraps."""
    shape: tuple[int, ...]
    """Of the whole parameter."""
    strides: tuple[int, ...]
    span: range
    """Where the elements lie in the whole parameter's memory."""
    offset: int | None
    """Where they start in the flat parameter. None under `use_orig_params`, where they are a tensor of their own."""
    split_over: DeviceMesh | None
    outer_mesh: DeviceMesh | None
    """The mesh that FSDP was given or, failing that, the one of its replicas."""

    @property
    def meshes(self) -> list[DeviceMesh]:
        """The meshes that it is known to lie on."""
        return [mesh for mesh in (self.outer_mesh, self.split_over) if mesh is not None]

    def name_within(self, tensor_name: str) -> str:
        """Return the parameter's name in the model, given that of the tensor which holds it."""
        if self.offset is None:
            return tensor_name
        return unwrapped_name(tensor_name[: tensor_name.rfind(".") + 1] + self.name)

    def place(self, whole: Piece) -> Piece:
        """Return this rank's piece of the parameter."""
        if self.strides != torch.empty(self.shape, device="meta").stride():  # its shards follow the order in memory
            return positions.unplaced(whole, [len(self.span)])
        if self.split_over is None:
            return whole
        mesh = positions.mesh_key(self.split_over.mesh.tolist())
        return positions.fragment(whole, self.span.start, len(self.span), axis_names(self.split_over)[0], mesh)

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
    others = [thing for thing in gc.get_objects() if issubclass(type(thing), FSDP) and thing not in units]
    return units + [unit for unit in others if hasattr(unit, "compute_device") and wanted & _managed(unit)]


def _managed(unit: FSDP) -> set[int]:
    flat, _ = torch_private.fsdp1_flat_parameter(unit)
    if flat is None:
        return set()
    return {id(flat if original is None else original) for original, *_ in torch_private.flat_contents(flat)}


def find_flattened(modules: Iterable[nn.Module]) -> dict[int, list[Flattened]]:
    """Return the flattened parameters that each tensor holds, by its `id`. A flat parameter holds several."""
    by_tensor: dict[int, list[Flattened]] = {}
    meshes: dict[tuple[object, ...], tuple[DeviceMesh, DeviceMesh | None]] = {}
    for unit in (module for module in modules if isinstance(module, FSDP)):
        flat, is_sharded = torch_private.fsdp1_flat_parameter(unit)
        if flat is None:
            continue
        key = (unit.process_group, *torch_private.fsdp1_replication(unit))
        if key not in meshes:
            meshes[key] = _meshes(unit)
        shards, outer = meshes[key]
        for original, name, shape, strides, start, offset, count in torch_private.flat_contents(flat):
            tensor, within_flat = (flat, offset) if original is None else (original, None)
            span, split_over = range(start, start + count), shards if is_sharded else None
            flattened = Flattened(name, shape, strides, span, within_flat, split_over, outer)
            by_tensor.setdefault(id(tensor), []).append(flattened)
    return by_tensor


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
