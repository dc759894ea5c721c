"""These trainers are right on ordinary steps. Each goes wrong on awkward data, or where two features meet."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from clipcheck.adapters.control import local
from clipcheck.api import Batch, Job
from clipcheck.faults.registry import fault
from clipcheck.faults.steps import OnLocalGradients
from clipcheck.fixtures.trained.experts import Experts, MixtureOfExperts
from clipcheck.fixtures.trained.models import TokenModel
from clipcheck.fixtures.trained.trainer import TorchTrainer

_PLAIN = "trained/fsdp2/L2/fp32/mlp.clips-odd"


@fault("offload-drops-microbatches", "microbatches-dropped", f"{_PLAIN}+3-microbatches+cpu-offload")
class OffloadDropsMicrobatches(TorchTrainer):
    """With offload, each microbatch's gradients replace those on the host, instead of adding to them."""

    @contextlib.contextmanager
    def syncing(self, wanted: bool) -> Iterator[None]:
        if self.job.cpu_offload:
            self.optimizer.zero_grad()
        with super().syncing(wanted or self.job.cpu_offload):
            yield


@fault("offload-always-l2", "exponent", "trained/fsdp2/L1/fp32/mlp.clips-odd+cpu-offload")
class OffloadAlwaysL2(TorchTrainer):
    """Its path for offload takes the L2 norm, whatever the norm type."""

    def setup(self, job: Job) -> None:
        super().setup(dataclasses.replace(job, norm_type=2.0) if job.cpu_offload else job)


@fault("loss-never-scaled", "gradient-factor", f"{_PLAIN}.loss-scale")
class LossNeverScaled(TorchTrainer):
    """It divides the gradients by a loss scale that it never applied."""

    def loss(self, batch: Batch, output: Tensor) -> Tensor:
        return super().loss(batch, output) / self.scaler.get_scale()


@fault("unscales-by-the-new-scale", "gradient-factor", f"{_PLAIN}.loss-scale")
class UnscalesByTheNewScale(OnLocalGradients):
    """In a step in which the loss scale grows, it divides by the grown one."""

    _good_steps = 0

    def overflowed(self) -> bool:
        has_overflowed = super().overflowed()
        self._good_steps = 0 if has_overflowed else self._good_steps + 1
        if self.job.loss_scaling and not has_overflowed and self._good_steps % self.scaler.get_growth_interval() == 0:
            for grad in self.local_gradients():
                grad.div_(self.scaler.get_growth_factor())
        return has_overflowed


@fault("scale-never-backs-off", "loss-scale-schedule", "trained/fsdp2/L2/fp16/grad-scaler")
class ScaleNeverBacksOff(TorchTrainer):
    """It skips a step that overflows, and keeps the scale that made it overflow."""

    def setup(self, job: Job) -> None:
        super().setup(job)
        self.scaler.set_backoff_factor(1.0)


@fault("zero-norm-raises", "raises", f"{_PLAIN}.zero-gradients")
class ZeroNormRaises(TorchTrainer):
    """It takes a norm of zero for an error."""

    def clip(self) -> Any:
        norm = super().clip()
        if norm == 0:
            raise AssertionError("the norm must be positive")
        return norm


@fault("zero-step-skipped", "update-factor", f"{_PLAIN}.adam.zero-gradients")
class ZeroStepSkipped(TorchTrainer):
    """It skips a step whose norm is zero, in which Adam would still move the weights."""

    def is_nonfinite(self, norm: Any) -> bool:
        return super().is_nonfinite(norm) or (not self.job.loss_scaling and float(norm) == 0)


@fault("nan-sought-in-first-group", "nonfinite-step", "trained/fsdp2/L2/fp32/nan-in-head+2-groups")
class NanSoughtInFirstGroup(TorchTrainer):
    """It looks for non-finite gradients only in the optimizer's first group."""

    def clip(self) -> Any:
        self._first_norm = self.clip_some(self.optimizer.param_groups[0]["params"], None)
        return super().clip()

    def is_nonfinite(self, norm: Any) -> bool:
        return norm is not None and super().is_nonfinite(self._first_norm)


@fault("skipped-step-counted", "nonfinite-step", f"{_PLAIN}.adam.nan")
class SkippedStepCounted(TorchTrainer):
    """A step that it skips still counts in Adam's bias correction."""

    def skip(self) -> None:
        super().skip()
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"] += 1


@fault("nan-step-not-skipped", "nonfinite-step", f"{_PLAIN}.nan")
class NanStepNotSkipped(TorchTrainer):
    """It says that it skips non-finite steps, and looks only for an infinite norm."""

    def is_nonfinite(self, norm: Any) -> bool:
        return math.isinf(float(norm))


@fault("nan-skip-not-shared", "overflow-disagreement", f"{_PLAIN}.inf")
class NanSkipNotShared(OnLocalGradients):
    """Each rank decides by its own shards whether to skip the step, and clips only what it does not skip."""

    def step(self, batches: Sequence[Batch]) -> Any:
        if "nonfinite" not in self.case.features:
            return super().step(batches)
        self.backward(batches)
        self.synchronise()
        unclipped = [grad.clone() for grad in self.local_gradients()]
        norm = self.clip()
        if not all(grad.isfinite().all() for grad in unclipped):
            self.skip()
            return norm
        if self.is_nonfinite(norm):
            for grad, values in zip(self.local_gradients(), unclipped, strict=True):
                grad.copy_(values)
        self.update()
        return norm


@fault("skipped-step-not-cleared", "stale", f"{_PLAIN}.nan")
class SkippedStepNotCleared(TorchTrainer):
    """When it skips a step, it also skips clearing the gradients."""

    def skip(self) -> None:
        """Do nothing, which is the fault."""


@fault("mean-of-microbatch-means", "token-weighting", "trained/ddp2/L2/fp32/uneven-tokens+3-microbatches")
class MeanOfMicrobatchMeans(TorchTrainer):
    """It gives each microbatch the same weight, and does not declare that."""

    def loss(self, batch: Batch, output: Tensor) -> Tensor:
        return self.scaler.scale(batch.loss(output) / (max(batch.tokens, 1) * len(self.batches)))


@fault("tokenless-rank-divides-by-zero", "nonfinite-scaling", f"{_PLAIN}.tokenless-rank")
class TokenlessRankDividesByZero(TorchTrainer):
    """It takes each microbatch's mean and weighs it by its tokens, which is NaN where there are none."""

    def loss(self, batch: Batch, output: Tensor) -> Tensor:
        tokens = torch.tensor(float(batch.tokens), dtype=output.dtype, device=output.device)
        return super().loss(batch, output * (tokens / tokens))


@fault("short-window-divided-in-full", "gradient-factor", f"{_PLAIN}.short-window+3-microbatches")
class ShortWindowDividedInFull(TorchTrainer):
    """It divides by the usual number of microbatches, also in a step that has fewer."""

    def loss(self, batch: Batch, output: Tensor) -> Tensor:
        return super().loss(batch, output) * (len(self.batches) / self.job.microbatches)


@fault("unused-keeps-its-gradient", "stray-gradient", f"{_PLAIN}.unused-on-steps")
class UnusedKeepsItsGradient(TorchTrainer):
    """Each backward pass overwrites a buffer of gradients, so an unused parameter gets that of the step before."""

    def setup(self, job: Job) -> None:
        super().setup(job)
        self._buffer: dict[str, Tensor] = {}

    def synchronise(self) -> None:
        super().synchronise()
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                self._buffer[name] = parameter.grad.clone()
            else:
                parameter.grad = self._buffer.get(name)


@fault("clips-those-of-the-first-step", "left-out", "trained/fsdp2/L2/fp32/unused-at-first")
class ClipsThoseOfTheFirstStep(TorchTrainer):
    """It lists the parameters that have a gradient once, in the first step."""

    _listed: list[Tensor] | None = None

    def clip(self) -> Any:
        self._listed = self._listed or [weight for weight in self.parameters.values() if weight.grad is not None]
        return self.clip_some(self._listed, self.job.max_norm)


@fault("reentrant-checkpoint", "lost-gradient", "trained/ddp2/L2/fp32/adapters.clips-odd+checkpointing")
class ReentrantCheckpoint(TorchTrainer):
    """It checkpoints the first block reentrantly. Behind a frozen embedding, no gradient then reaches that block."""

    def wrap(self, part: TokenModel) -> nn.Module:
        wrapped = super().wrap(part)
        if not self.job.checkpointing:
            return wrapped
        first = next(iter(part.blocks.values()), None)
        part.checkpoint_blocks(lambda block, x: checkpoint(block, x, use_reentrant=block is first))
        if isinstance(wrapped, nn.parallel.DistributedDataParallel):
            group = wrapped.process_group
            return nn.parallel.DistributedDataParallel(part, process_group=group, find_unused_parameters=True)
        return wrapped


@fault("router-not-summed", "never-summed", "trained/tp2/L2/fp32/moe")
class RouterNotSummed(TorchTrainer):
    """With experts on tp and no ep, it takes each rank's term of the router's gradient for the whole."""

    def sum_partial(self, grad: Any, parameter: Any) -> Any:
        layers = [module for part in self.parts for module in part.modules() if isinstance(module, MixtureOfExperts)]
        if "ep" not in self.job.context.layout and any(parameter is layer.router.weight for layer in layers):
            return type(grad).from_local(grad.to_local(), parameter.device_mesh, parameter.placements)
        return super().sum_partial(grad, parameter)


@fault("experts-reduced-as-dense", "shards-mixed", "trained/fsdp2-ep2/L2/fp32/moe")
class ExpertsReducedAsDense(TorchTrainer):
    """It averages each rank's experts with those of the other ranks, as it does the dense parameters."""

    def synchronise(self) -> None:
        super().synchronise()
        for experts in (module for module in self.experts if isinstance(module, Experts)):
            for grad in (local(weight.grad) for weight in experts.parameters() if weight.grad is not None):
                dist.all_reduce(grad.div_(dist.get_world_size(experts.group)), group=experts.group)


@fault("accumulates-in-bf16", "precision", "trained/fsdp2/L2/bf16/sharp+4-microbatches+cancelling-microbatches")
class AccumulatesIn16Bits(OnLocalGradients):
    """It keeps the sum over microbatches in the dtype of the computation."""

    def is_narrow(self) -> bool:
        return self.job.compute_dtype is not None and isinstance(self.wrapped[0], FSDPModule)

    @contextlib.contextmanager
    def syncing(self, wanted: bool) -> Iterator[None]:
        is_narrow = self.is_narrow()
        with super().syncing(wanted or is_narrow):
            yield
        for grad in self.local_gradients() if is_narrow else ():
            grad.copy_(grad.to(self.job.compute_dtype))


@fault(
    "offload-accumulates-in-bf16",
    "precision",
    "trained/fsdp2/L2/bf16/sharp+4-microbatches+cpu-offload+2-groups+cancelling-microbatches",
)
class OffloadAccumulatesIn16Bits(AccumulatesIn16Bits):
    """Only its buffer on the host has the dtype of the computation."""

    def is_narrow(self) -> bool:
        return self.job.cpu_offload and super().is_narrow()


@fault("reduces-in-bf16", "precision", "trained/fsdp2/L2/bf16/sharp+4-microbatches+cancelling-ranks")
class ReducesIn16Bits(TorchTrainer):
    """It sums each microbatch over the ranks in the dtype of the computation, whatever the job asks for."""

    def setup(self, job: Job) -> None:
        super().setup(dataclasses.replace(job, reduce_dtype=job.compute_dtype))

    @contextlib.contextmanager
    def syncing(self, wanted: bool) -> Iterator[None]:
        with super().syncing(wanted or self.job.compute_dtype is not None):
            yield


@fault("step-norm-in-bf16", "precision", "trained/fsdp2/L2/bf16/sharp+4-microbatches")
class StepNormIn16Bits(TorchTrainer):
    """It rounds the norm of its fp32 gradients to the dtype of the computation."""

    def clip(self) -> Any:
        return torch.as_tensor(super().clip()).to(self.job.compute_dtype or torch.float64)
