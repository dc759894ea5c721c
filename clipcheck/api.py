"""Defines the interface between clipcheck and the code that it tests. Importing this does not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True, kw_only=True)
class Case:
    """Holds what an implementation may know of a case when it decides whether it supports it."""

    layout: Mapping[str, int]
    """This gives the size of each axis in the layout, such as `{"fsdp": 2, "tp": 2}`."""
    norm_type: float
    dtypes: frozenset[str]
    """Each is one of "fp16", "bf16", "fp32" and "fp64"."""
    features: frozenset[str]
    device: str
    backend: str


@dataclass(frozen=True, kw_only=True)
class Facts:
    """Holds what a parameter's placements do not say about it."""

    name: str = ""
    expert: bool = False
    tied: tuple[int, ...] = ()
    """These pipeline stages each hold this weight, with equal gradients. It is empty if only one stage does."""
    split_over: DeviceMesh | None = None
    """For a plain tensor that is a shard, each rank of this mesh holds a different part."""


@dataclass(frozen=True, kw_only=True)
class Context:
    """Describes where a clipper is running."""

    layout: Mapping[str, int]
    device: str
    mesh: DeviceMesh | None
    """This holds the ranks of this pipeline stage, with named axes. It is None if the layout has no axis but `pp`."""
    expert_mesh: DeviceMesh | None
    """This holds the same ranks as experts see them. It is None without an `ep` axis."""
    pp_mesh: DeviceMesh | None
    facts: Mapping[Tensor, Facts]
    """This has an entry for every parameter on this rank."""
    audited: bool = False
    """This is set in an audit. The parameters are then a real job's, and the flags that their framework reads on them
    are under test: keep those, and derive none from `facts`."""
    model_parts: Sequence[torch.nn.Module] = ()
    """In an audit that was given modules, and no loose parameters, these are the modules."""


class Implementation:
    """Holds what clippers and trainers both declare. One instance is made for each case, on each rank."""

    eps: float = 1e-6
    """This is the epsilon in `max_norm / (norm + eps)`."""
    package: str | None = None
    """The report shows this distribution's version, and known failures are matched against it."""
    shim: str | None = None
    """This describes anything that the adapter changes so that the code runs here. The report shows it."""
    limits: Mapping[str, str] = {}
    """This gives a reason for each feature that the framework documents as unsupported, or rejects on purpose."""

    def unsupported(self, case: Case) -> str | None:
        """Return why this case is outside the contract, or None.

        This is called outside the ranks, with no process group.
        """
        return next((why for feature, why in self.limits.items() if feature in case.features), None)

    def logged(self, norm: Any) -> float:
        """Return the number that the framework's users would log, given what the clip returned."""
        return float(norm)


class Clipper(Implementation, ABC):
    """Subclass this for a clip function that needs the meshes, or facts that placements do not carry."""

    measures: bool = False
    """Set this if `max_norm=None` returns the norm and changes nothing."""

    @abstractmethod
    def clip(self, parameters: Iterable[Tensor], max_norm: Any, norm_type: Any, context: Context) -> Any:
        """Clip in place, and return the norm as a number, a tensor or a DTensor.

        Add keyword parameters named `foreach` or `error_if_nonfinite` to get the cases that set them.
        """


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Holds one microbatch on one rank."""

    inputs: Tensor
    loss: Callable[[Tensor], Tensor]
    """This maps the model's output to the sum of this microbatch's token losses."""
    tokens: int
    """This many tokens count in that sum."""
    step_tokens: int
    """The step's loss is the sum over all data-parallel ranks and microbatches, divided by this."""


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """Describes what `Job.make_optimizer` makes, for an engine that builds its optimizer from a configuration."""

    kind: Literal["sgd", "adam"] = "sgd"
    """SGD has no momentum, and neither has weight decay."""
    lr: float = 0.125
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    groups: int = 1
    """The parameters are dealt into this many groups. All have the same settings, so any split is right."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """Describes what a trainer is asked to train."""

    model: Any
    """This is a whole `nn.Module`, equal on every rank. `blocks` is a ModuleDict of the layers worth wrapping.
    `split_experts(ep_mesh)` spreads the experts over a 1D mesh and returns their modules. `tie()` ties the head
    to the embedding again, after a wrapper has replaced parameters. `checkpoint_blocks(function)` has each block
    called as `function(block, x)`, which is torch's non-reentrant checkpoint if it is left out."""
    context: Context
    make_optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer]
    max_norm: float
    norm_type: float | str
    data_ranks: int
    """This many ranks of a stage see different tokens: ddp × fsdp × cp."""
    microbatches: int
    """Each step has this many. With "short-window", one step has fewer."""
    compute_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    loss_scaling: Mapping[str, Any]
    """These are the keyword arguments for a GradScaler. If there are none, the loss is not scaled."""
    cpu_offload: bool
    before_clip: Callable[[Mapping[str, Tensor | None]], None]
    """Call this with the synchronised gradients, by parameter name. Each is a DTensor or the whole tensor."""
    after_clip: Callable[[Mapping[str, Tensor | None]], None]
    """Call this with them again after the clip. If neither is called, the gradients are read off the SGD update."""
    optimizer: OptimizerSettings = OptimizerSettings()
    checkpointing: bool = False
    """If this is set, recompute each block's activations in the backward pass."""
    unused_parameters: bool = False
    """If this is set, some forward passes leave out `model.rare_norm`."""


class Trainer(Implementation, ABC):
    """Subclass this for an engine that owns the whole step, and cannot clip apart from its wrapping."""

    handles: frozenset[str] = frozenset({"ddp", "fsdp"})
    """This lists the axes that it lays a model out on, and any of "mixed-precision", "loss-scale", "cpu-offload",
    "checkpointing", "short-window", "unused-on-steps" and "unused-on-ranks"."""
    on_nonfinite: Literal["skip", "apply", "raise", None] = None
    """This says what it does with NaN or infinite gradients when there is no loss scale. With None, it may do any
    of the three, if all ranks do the same."""
    loss_mean: Literal["tokens", "microbatches", "global-microbatches", "ranks"] = "tokens"
    """This says what weighs the same in a step's loss: each token; each microbatch of each data-parallel rank; each
    microbatch, taken over all ranks; or each data-parallel rank."""
    loss_scale_schedule: Literal["grad-scaler", "own"] = "grad-scaler"
    """With "own", ranks must agree on the scale, and it may fall only on an overflow and rise only without one."""
    own_optimizer: bool = False
    """Set this if its update is not the one that `job.optimizer` describes. One device then takes each step from the
    trainer's weights, and the trainer must call `before_clip` and `after_clip`."""

    @abstractmethod
    def setup(self, job: Job) -> None:
        """Wrap `job.model`, and make its optimizer."""

    @abstractmethod
    def step(self, batches: Sequence[Batch]) -> Any:
        """Run backward on each microbatch, clip, update and clear. Return the norm, or None if it is hidden."""

    @abstractmethod
    def weights(self) -> Mapping[str, Tensor]:
        """Return this rank's weights by their names in the unwrapped model, each a DTensor or the whole tensor."""

    def loss_scale(self) -> float | None:
        """Return the scale for the next step. This is needed only with "loss-scale"."""
        return None
