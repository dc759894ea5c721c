"""Adapts `_clip_grad_norm` of OLMo-core's transformer train modules, with and without a pipeline.

The constructors need OLMo's own Transformer, so a module is made bare and given the attributes that the method reads.
"""

from collections.abc import Iterable
from typing import Any

from olmo_core.train.train_module import TransformerPipelineTrainModule, TransformerTrainModule
from torch import Tensor, nn

from clipcheck.adapters.torch_utils import NO_PLAIN_SHARDS
from clipcheck.api import Case, Clipper, Context
from clipcheck.runners.blame import stateless


class OlmoCore(Clipper):
    """Clips with OLMo-core."""

    package = "ai2-olmo-core"
    limits = {
        "plain-shards": NO_PLAIN_SHARDS,
        "tied": "OLMo-core refuses tied embeddings together with pipeline parallelism",
    }

    def unsupported(self, case: Case) -> str | None:
        """Also refuse a norm type that is a string, in a pipeline."""
        if {"pipeline", "string-norm"} <= case.features:
            return "norm_type is declared as a float, and the pipeline branch does arithmetic on it"
        return super().unsupported(case)

    def clip(
        self,
        parameters: Iterable[Tensor],
        max_norm: Any,
        norm_type: Any,
        context: Context,
        foreach: bool | None = None,
    ) -> Any:
        """Call the method of the train module that fits the layout, and return its norm."""
        model = nn.ParameterList(parameters)
        if context.pp_mesh is None:
            module = object.__new__(TransformerTrainModule)
            module.model = model
        else:
            module = object.__new__(TransformerPipelineTrainModule)
            module.model_parts, module.pp_group = [model], context.pp_mesh.get_group()
        with stateless():
            return module._clip_grad_norm(max_norm, norm_type, foreach)
