"""Describes a parameter to a framework that holds plain shards, and is told of them by process groups and flags."""

from collections.abc import Mapping

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from clipcheck.adapters.control import gradient_or_weight
from clipcheck.api import Context, Facts
from clipcheck.capture.tensors import axis_names

FIXED_GROUPS = {
    "own-mesh": "it is given the process groups of the layout, and cannot be told of another mesh",
    "split-over-replicas": "its data-parallel ranks hold copies, and it cannot be told that some hold shards",
}
"""These are limits of every such framework."""


def axis_sizes(layout: Mapping[str, int]) -> dict[str, int]:
    """Return the size of every axis, which is 1 if the layout lacks it."""
    return {"pp": 1, "ddp": 1, "fsdp": 1, "cp": 1, "tp": 1, "ep": 1, **layout}


def own_stage(context: Context) -> int:
    """Return this rank's pipeline stage."""
    return 0 if context.pp_mesh is None else context.pp_mesh.get_local_rank()


def axes_of(mesh: DeviceMesh | None) -> tuple[str, ...]:
    """Return the names of a mesh's axes."""
    return () if mesh is None else axis_names(mesh)


def split_axes(parameter: Tensor, facts: Facts) -> frozenset[str]:
    """Return the axes along which ranks hold different parts of a parameter's gradient."""
    tensor = gradient_or_weight(parameter)
    if not isinstance(tensor, DTensor):
        return frozenset(axes_of(facts.split_over))
    pairs = zip(axes_of(tensor.device_mesh), tensor.placements, strict=True)
    return frozenset(axis for axis, placement in pairs if not (placement.is_replicate() or placement.is_partial()))


def coordinates_on(mesh: DeviceMesh) -> dict[str, int]:
    """Return this rank's index along each axis. Where ranks do not ascend, that is not its rank in the axis's group."""
    return dict(zip(axes_of(mesh), mesh.get_coordinate() or (), strict=True))
