"""Adapts NeMo Automodel's `clip_grad_norm`, with its pipeline and expert paths."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from clipcheck.api import Clipper, Context
from clipcheck.capture.frameworks import automodel

clip_grad_norm = automodel.CLIP.load()


def _marked(parameter: Tensor, context: Context) -> nn.Module:
    """Return a module that holds one parameter, and is marked as Automodel's grouped experts are if it is theirs."""
    part: Any = nn.Module()
    part.register_parameter("weight", parameter)
    part._nemo_ep_local_expert_params = context.facts[parameter].expert
    return part


class Automodel(Clipper):
    """Clips with NeMo Automodel."""

    package = "nemo-automodel"
    limits = {
        "tied": "Automodel refuses weight tying together with pipeline parallelism",
        "string-norm": "its signature declares norm_type as a float, and its docs name no string",
        "plain-shards-beyond-ep": "it takes no process group for plain shards, unless they are experts split over ep",
    }

    def clip(
        self, parameters: Iterable[Tensor], max_norm: Any, norm_type: Any, context: Context, foreach: bool = True
    ) -> Any:
        """Clip an audited job's own modules, or else each parameter in a module of its own."""
        return clip_grad_norm(
            max_norm,
            list(context.model_parts) or [_marked(parameter, context) for parameter in parameters],
            norm_type=norm_type,
            pp_enabled=context.pp_mesh is not None,
            device_mesh=context.pp_mesh,
            pp_axis_name="pp",
            moe_mesh=context.expert_mesh,
            ep_axis_name="ep",
            foreach=foreach,
        )
