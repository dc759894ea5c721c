"""The interface between clipcheck and the code that it tests. Importing this does not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True, kw_only=True)
class Case:
    """What an implementation may know of a case when it decides whether it supports it."""

    layout: Mapping[str, int]
    """The size of each axis in the layout, such as `{"fsdp": 2, "tp": 2}`."""
    norm_type: float
    dtypes: frozenset[str]
    """Of "fp16", "bf16", "fp32" and "fp64"."""
    features: frozenset[str]
    device: str
    backend: str


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What a parameter's placements do not say."""

    name: str = ""
    expert: bool = False
    tied: tuple[int, ...] = ()
    """The pipeline stages that each hold this weight, with equal gradients. Empty if only one does."""
    split_over: DeviceMesh | None = None
    """For a plain tensor that is a shard: the mesh whose ranks each hold a different part."""


@dataclass(frozen=True, kw_only=True)
class Context:
    """Where a clipper is running."""

    layout: Mapping[str, int]
    device: str
    mesh: DeviceMesh | None
    """The ranks of this pipeline stage, with named axes. None if the layout has no axis but `pp`."""
    expert_mesh: DeviceMesh | None
    """The same ranks as experts see them. None without an `ep` axis."""
    pp_mesh: DeviceMesh | None
    facts: Mapping[Tensor, Facts]
    """Has an entry for every parameter on this rank."""


class Implementation:
    """What clippers and trainers both declare. One instance is made for each case, on each rank."""

    eps: float = 1e-6
    """The epsilon in `max_norm / (norm + eps)`."""
    package: str | None = None
    """The distribution whose version the report shows, and known failures are matched against."""
    shim: str | None = None
    """Anything the adapter changes so that the code runs here. The report shows it."""
    limits: Mapping[str, str] = {}
    """Features that the framework documents as unsupported or rejects on purpose, each with the reason."""

    def unsupported(self, case: Case) -> str | None:
        """Why this case is outside the contract, or None. Called outside the ranks, with no process group."""
        return next((why for feature, why in self.limits.items() if feature in case.features), None)

    def logged(self, norm: Any) -> float:
        """The number that the framework's users would log, given what the clip returned."""
        return float(norm)


class Clipper(Implementation, ABC):
    """A clip function that needs the meshes, or facts that placements do not carry."""

    measures: bool = False
    """Whether `max_norm=None` means: return the norm and change nothing."""

    @abstractmethod
    def clip(self, parameters: Iterable[Tensor], max_norm: Any, norm_type: Any, context: Context) -> Any:
        """Clip in place, and return the norm as a number, a tensor or a DTensor.

        Add keyword parameters named `foreach` or `error_if_nonfinite` to get the cases that set them.
        """


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One microbatch on one rank."""

    inputs: Tensor
    loss: Callable[[Tensor], Tensor]
    """From the model's output to the sum of this microbatch's token losses."""
    tokens: int
    """How many tokens count in that sum."""
    step_tokens: int
    """The step's loss is the sum over all data-parallel ranks and microbatches, divided by this."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a trainer is asked to train."""

    model: Any
    """A whole `nn.Module`, equal on every rank. `blocks` is a ModuleDict of the layers worth wrapping.
    `split_experts(ep_mesh)` spreads the experts over a 1D mesh and returns their modules. `tie()` ties the head
    to the embedding again, after a wrapper has replaced parameters."""
    context: Context
    make_optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer]
    max_norm: float
    norm_type: float | str
    data_ranks: int
    """How many ranks of a stage see different tokens: ddp × fsdp × cp."""
    microbatches: int
    compute_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    loss_scaling: Mapping[str, Any]
    """Keyword arguments for a GradScaler. Empty for none."""
    cpu_offload: bool
    before_clip: Callable[[Mapping[str, Tensor | None]], None]
    """Shows the synchronised gradients, by parameter name. Each is a DTensor or the whole tensor."""
    after_clip: Callable[[Mapping[str, Tensor | None]], None]
    """Shows them again. If neither is called, the gradients are read off the SGD update."""


class Trainer(Implementation, ABC):
    """Owns the whole step: for engines whose clipping cannot be called apart from their wrapping."""

    handles: frozenset[str] = frozenset({"ddp", "fsdp"})
    """The axes it lays a model out on, and any of "mixed-precision", "loss-scale" and "cpu-offload"."""

    @abstractmethod
    def setup(self, job: Job) -> None:
        """Wrap `job.model`, and make its optimizer."""

    @abstractmethod
    def step(self, batches: Sequence[Batch]) -> Any:
        """Run backward on each microbatch, clip, update and clear. Return the norm, or None if it is hidden."""

    @abstractmethod
    def weights(self) -> Mapping[str, Tensor]:
        """This rank's weights by their names in the unwrapped model, each a DTensor or the whole tensor."""

    def loss_scale(self) -> float | None:
        """The scale for the next step. Needed only with "loss-scale"."""
        return None
