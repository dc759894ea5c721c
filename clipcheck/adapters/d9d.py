"""Adapts d9d's `group_parameters_for_norm` and `clip_grad_norm_distributed_`."""

from collections.abc import Iterable
from typing import Any

from d9d.internals.grad_norm import clip_grad_norm_distributed_, group_parameters_for_norm
from torch import Tensor

from clipcheck.adapters.cuda_on_cpu import cuda_on_cpu
from clipcheck.api import Clipper, Context


class D9d(Clipper):
    """Clips with d9d."""

    package = "d9d"
    measures = True
    shim = 'without a GPU, the zero that an empty stage makes on "cuda" is made on the CPU'
    limits = {
        "multi-axis-shards": "it rejects, on purpose, a tensor sharded on more than one mesh axis",
        "missing-grad": "it rejects, on purpose, a trainable parameter without a gradient",
        "partial": "d9d reduces gradients in its synchronizer, before the clip",
        "plain-shards": "it reads sharding from DTensor placements, so a plain tensor is whole",
        "tied": "d9d has no way to tie a weight across stages",
        "zero-max-norm": "a max_norm of 0 is its way to measure without clipping",
        "string-norm": "norm_type is documented as a float",
    }

    def clip(self, parameters: Iterable[Tensor], max_norm: Any, norm_type: Any, context: Context) -> Any:
        """Group the parameters as d9d does, clip them, and return the norm."""
        groups = group_parameters_for_norm(parameters)
        with cuda_on_cpu(context.device):
            return clip_grad_norm_distributed_(groups, max_norm, norm_type, context.pp_mesh)
