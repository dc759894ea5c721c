"""Says along which axes a parameter is split, for frameworks that are told so by process groups and flags."""

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from clipcheck.api import Facts
from clipcheck.capture.tensors import axis_names


def axes_of(mesh: DeviceMesh | None) -> tuple[str, ...]:
    """Return the names of a mesh's axes."""
    return () if mesh is None else axis_names(mesh)


def split_axes(parameter: Tensor, facts: Facts) -> frozenset[str]:
    """Return the axes along which ranks hold different parts of a parameter."""
    if not isinstance(parameter, DTensor):
        return frozenset(axes_of(facts.split_over))
    pairs = zip(axes_of(parameter.device_mesh), parameter.placements, strict=True)
    return frozenset(axis for axis, placement in pairs if not placement.is_replicate())
