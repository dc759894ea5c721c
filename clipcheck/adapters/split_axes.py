"""Says along which axes a parameter is split, for frameworks that are told so by process groups and flags."""

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from clipcheck.adapters.control import gradient_or_weight
from clipcheck.api import Facts
from clipcheck.capture.tensors import axis_names

FIXED_GROUPS = {
    "own-mesh": "it is given the process groups of the layout, and cannot be told of another mesh",
    "split-over-replicas": "its data-parallel ranks hold copies, and it cannot be told that some hold shards",
}
"""These are limits of every such framework."""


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
