"""Adapts `optimizer_step` of AReaL's Archon engine, which chooses the groups for `fsdp2_clip_grad_norm` by itself.

The constructor needs a pretrained model, so an engine is made bare and given the attributes that the method reads.
"""

import functools
from collections.abc import Iterable
from typing import Any
from unittest import mock

from areal.api import ParallelStrategy
from areal.api.cli_args import OptimizerConfig, TrainEngineConfig
from areal.experimental.engine.archon_engine import ArchonEngine
from torch import Tensor, nn

from clipcheck.adapters.areal import Areal
from clipcheck.adapters.split_axes import axis_sizes
from clipcheck.api import Case, Context


@functools.cache
def _engine(pp: int = 1, fsdp: int = 1, cp: int = 1, tp: int = 1, ep: int = 1, **_: int) -> ArchonEngine:
    """Return an engine with its own process groups, whose optimizer and scheduler do nothing."""
    engine = object.__new__(ArchonEngine)
    engine.config = TrainEngineConfig()
    engine.optimizer, engine.lr_scheduler = mock.Mock(), mock.Mock(get_last_lr=lambda: [0.0])
    engine.create_process_group(
        ParallelStrategy(
            pipeline_parallel_size=pp,
            data_parallel_size=fsdp,
            context_parallel_size=cp,
            tensor_parallel_size=tp,
            expert_parallel_size=ep,
        )
    )
    return engine


class Archon(Areal):
    """Clips with the Archon engine."""

    limits = {
        "tied": Areal.limits["tied"],
        "fsdp-replicated": Areal.limits["fsdp-replicated"],
        "cp-replicated": "Archon documents that the ranks of cp take part in sharding the weights",
        "own-mesh": Areal.limits["own-mesh"],
        "renumbered-ranks": "the engine builds its own meshes, and cannot be told of another order of ranks",
    }

    def unsupported(self, case: Case) -> str | None:
        """Also refuse every norm but L2, and the layouts that Archon has no mesh for."""
        size = axis_sizes(case.layout)
        if case.norm_type != 2:
            return "the configuration has no norm type: the engine clips by the L2 norm"
        if size["ddp"] > 1:
            return "Archon documents that it has no replicated data parallelism yet"
        if size["ep"] > 1 and size["ep"] % (size["cp"] * size["tp"]):
            return "Archon rejects, on purpose, an ep that is not a multiple of cp × tp"
        return super().unsupported(case)

    def clip(self, parameters: Iterable[Tensor], max_norm: Any, norm_type: Any, context: Context) -> Any:
        """Call `optimizer_step`, and return the norm that it reports."""
        engine = _engine(**context.layout)
        engine.model_parts = [nn.ParameterList(parameters)]
        engine.optimizer_config = OptimizerConfig(gradient_clipping=max_norm)
        return engine.optimizer_step()["grad_norm"]
