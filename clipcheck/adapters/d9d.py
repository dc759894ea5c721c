"""Adapts d9d's `group_parameters_for_norm` and `clip_grad_norm_distributed_`."""

from collections.abc import Iterable
from typing import Any

from d9d.internals.grad_norm import group_parameters_for_norm
from torch import Tensor
from torch.distributed.tensor import Shard

from clipcheck import torch_private
from clipcheck.api import Clipper, Context
from clipcheck.capture.frameworks import d9d

clip_grad_norm_distributed_ = d9d.CLIP.load()

# d9d counts the placements that are instances of Shard. A strided shard is one only in older releases of torch.
_SEES_STRIDED = isinstance(torch_private.strided_shard(0, 2), Shard)
_REJECTED_SHARDS = "multi-axis-shards" if _SEES_STRIDED else "unstrided-multi-axis-shards"


class D9d(Clipper):
    """Clips with d9d."""

    package = "d9d"
    measures = True
    limits = {
        "plain-shards": "it reads sharding from DTensor placements, and cannot be told that a plain tensor is a shard",
        _REJECTED_SHARDS: "it rejects, on purpose, a tensor with Shard on more than one mesh axis",
        "missing-grad": "it rejects, on purpose, a trainable parameter without a gradient",
        "partial": "it documents that it reduces only over sharded axes: its synchronizer sums gradients first",
        "unnamed-mesh": "it rejects, on purpose, a mesh without names",
        "frozen-with-gradient": "it documents that it skips parameters which do not require gradients",
        "tied": "it cannot be told that two stages hold the same weight",
    }

    def clip(self, parameters: Iterable[Tensor], max_norm: Any, norm_type: Any, context: Context) -> Any:
        """Group the parameters as d9d does, clip them, and return the norm."""
        groups = group_parameters_for_norm(parameters)
        return clip_grad_norm_distributed_(groups, max_norm, norm_type, context.pp_mesh)
