"""Describes and reads the tensors of one rank."""

import functools

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from clipcheck.core.floats import NAMES
from clipcheck.core.geometry import PARTIAL, REPLICATE, Place, whole_box
from clipcheck.core.param_layout import Placement, RankLayout, part_on_mesh
from clipcheck.core.shards import Shard
from clipcheck.torch_private import local


def own_rank() -> int:
    """Return this process's rank, which is 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def dtype_name(tensor: Tensor) -> str:
    """Return clipcheck's name for one of the four float dtypes, and torch's for any other."""
    name = str(tensor.dtype).removeprefix("torch.")
    return NAMES.get(name, name)


def has_values(tensor: Tensor, sparse_too: bool = False) -> bool:
    """Return whether a local tensor can be read. DTensor and the compiler try operators on fake tensors first."""
    is_readable = tensor.layout == torch.strided or (sparse_too and tensor.is_sparse)
    return type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta and is_readable


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return a flat float64 copy."""
    return tensor.detach().to("cpu", torch.float64, copy=True).numpy().reshape(-1)


def axis_names(mesh: DeviceMesh) -> tuple[str, ...]:
    """Return the names of a mesh's axes, which are made up if it has none."""
    return tuple(mesh.mesh_dim_names or (f"dim{i}" for i in range(mesh.ndim)))


def _as_place(placement: dtensor.Placement) -> Place:
    if placement.is_partial():  # an average counts as a sum, since `term_weight` divides its terms
        operation = getattr(placement, "reduce_op", "sum")
        return PARTIAL._replace(reduce_op=operation) if operation in ("max", "min") else PARTIAL
    if placement.is_replicate():
        return REPLICATE
    if hasattr(placement, "split_factor"):
        return Place("_StridedShard", getattr(placement, "dim", 0), placement.split_factor)
    return Place("Shard", getattr(placement, "dim", 0))


def placement_of(tensor: Tensor) -> Placement:
    """Return how a tensor says that it lies on its mesh."""
    if not isinstance(tensor, DTensor):
        return Placement()
    return Placement(axis_names(tensor.device_mesh), tuple(map(_as_place, tensor.placements)), plain=False)


@functools.lru_cache(maxsize=256)
def ranks_on(mesh: DeviceMesh) -> np.ndarray:
    """Return a mesh's ranks, with one dim for each axis."""
    return np.array(mesh.mesh.tolist())


@functools.lru_cache(maxsize=1024)
def _part_on(
    mesh: DeviceMesh, placements: tuple[dtensor.Placement, ...], shape: tuple[int, ...], rank: int
) -> RankLayout:
    return part_on_mesh(shape, list(map(_as_place, placements)), ranks_on(mesh), rank)


def part_of(tensor: Tensor) -> RankLayout:
    """Return this rank's part of a DTensor whose mesh it is on. A plain tensor is taken to be whole."""
    shape = tuple(tensor.shape)
    if not isinstance(tensor, DTensor):
        return RankLayout(shape, whole_box(shape), (), (own_rank(),))
    part = _part_on(tensor.device_mesh, tensor.placements, shape, own_rank())
    local_shape = tuple(local(tensor).shape)
    return part if part.shape == local_shape else part._replace(shape=local_shape)


def term_weight(tensor: Tensor) -> float:
    """Return the weight of this rank's Partial term in the sum. It is below 1 where the terms are averaged."""
    weight = 1.0
    if isinstance(tensor, DTensor):
        for axis, placement in enumerate(tensor.placements):
            if isinstance(placement, dtensor.Partial) and placement.reduce_op == "avg":
                weight /= tensor.device_mesh.size(axis)
    return weight


def read_shard(name: str, tensor: Tensor, part: RankLayout | None = None) -> Shard:
    """Return all of this rank's elements, with no collective. Give `part` for a plain tensor that is a shard."""
    part = part_of(tensor) if part is None else part._replace(shape=tuple(tensor.shape))
    elements = local(tensor)
    if is_complex := elements.is_complex():
        elements = torch.view_as_real(elements.detach().resolve_conj())
    values = to_numpy(elements)
    if len(part.team) > 1:
        values *= term_weight(tensor)
    return Shard(name, (own_rank(),), dtype_name(elements), part, values, is_complex=is_complex)


def without_partial(placements: tuple[dtensor.Placement, ...]) -> tuple[dtensor.Placement, ...]:
    """Return the placements that a tensor has once its Partial terms are added."""
    return tuple(dtensor.Replicate() if placement.is_partial() else placement for placement in placements)


def settle(grad: Tensor, placements: tuple[dtensor.Placement, ...] | None) -> Tensor:
    """If a clip has redistributed a gradient, bring its elements back to the ranks that had them."""
    if placements is None or not isinstance(grad, DTensor) or grad.placements == placements:
        return grad
    with torch.no_grad():
        return grad.redistribute(placements=without_partial(placements))


def is_dense(tensor: Tensor) -> bool:
    """Return whether a tensor has plain memory to save. A lazy, meta, sparse, nested or packed one has not."""
    values = local(tensor)
    if torch.nn.parameter.is_lazy(values) or values.is_meta or values.is_nested or values.is_quantized:
        return False
    return values.layout == torch.strided and not hasattr(values, "__tensor_flatten__")
