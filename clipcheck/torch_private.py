"""Every use of a private API of torch. When a release of torch moves one, this is the file to mend."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor.placement_types import _StridedShard


def local(tensor: Tensor) -> Tensor:
    """Return this rank's elements. Unlike `to_local`, this does not touch autograd."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def dtensor_state(tensor: DTensor) -> Any:
    """Return the local tensor and the placements, which an in-place operation can replace."""
    return tensor._local_tensor, tensor._spec


def restore_dtensor_state(tensor: DTensor, state: Any) -> None:
    """Put back what `dtensor_state` returned."""
    tensor._local_tensor, tensor._spec = state


def strided_shard(dim: int, split_factor: int) -> Placement:
    """Return the placement that FSDP gives a dim which tensor parallelism has already split."""
    return _StridedShard(dim, split_factor=split_factor)
