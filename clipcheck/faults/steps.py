"""In these trainers the clip is right, and the step around it is not."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from clipcheck.adapters.control import local
from clipcheck.api import Batch, Job
from clipcheck.faults.registry import fault
from clipcheck.fixtures.trained.trainer import TorchTrainer


class OnLocalGradients(TorchTrainer):
    """A base for the faults that work on this rank's shards of the gradients."""

    def local_gradients(self) -> list[Tensor]:
        """Return this rank's elements of each gradient."""
        return [local(grad) for grad in self.gradients().values() if grad is not None]

    def local_norm(self) -> float:
        """Return the norm of those elements alone."""
        elements = torch.cat([grad.flatten() for grad in self.local_gradients()])
        return float(torch.linalg.vector_norm(elements, float(self.job.norm_type)))


@fault("accumulation-summed", "gradient-factor", "trained/fsdp2/L2/fp32/mlp+3-microbatches")
class AccumulationSummed(TorchTrainer):
    """It takes the mean within each microbatch, and never divides by their number."""

    def loss(self, batch: Batch, output: Tensor) -> Tensor:
        return super().loss(batch, output) * self.job.microbatches


@fault("pipeline-divides-twice", "gradient-factor", "trained/pp2/L2/fp64/mlp+3-microbatches")
class PipelineDividesTwice(TorchTrainer):
    """It divides by the microbatch count, which the pipeline schedule does too."""

    def stage_loss(self, output: Tensor, index: Tensor) -> Tensor:
        return super().stage_loss(output, index) / self.job.microbatches


@fault("accumulation-dropped", "microbatches-dropped", "trained/fsdp1/L2/fp32/mlp+3-microbatches")
class AccumulationDropped(TorchTrainer):
    """It clears the gradients before every microbatch, not before every step."""

    @contextlib.contextmanager
    def syncing(self, wanted: bool) -> Iterator[None]:
        self.optimizer.zero_grad()
        yield


@fault("loss-per-shard", "token-weighting", "trained/cp2/L2/fp64/transformer-uneven-tokens")
class LossPerShard(TorchTrainer):
    """It takes the mean over each rank's own tokens, however many it has."""

    def loss(self, batch: Batch, output: Tensor) -> Tensor:
        return self.scaler.scale(batch.loss(output) / (max(batch.tokens, 1) * self.job.microbatches))


@fault("data-parallel-sum", "gradient-factor", "trained/ddp2-fsdp2/L2/fp32/mlp")
class DataParallelSum(TorchTrainer):
    """It normalises by the global token count as if the wrappers summed, when they average."""

    def loss(self, batch: Batch, output: Tensor) -> Tensor:
        return super().loss(batch, output) / self.job.data_ranks


@fault("clip-before-unscale", "gradient-factor", "trained/fsdp2/L2/fp16/grad-scaler")
class ClipBeforeUnscale(TorchTrainer):
    """It clips the scaled gradients, and leaves the unscaling to `scaler.step`."""

    def unscale(self) -> None:
        """Leave the unscaling to `update`."""

    def overflowed(self) -> bool:
        return False


@fault("overflow-not-shared", "overflow-disagreement", "trained/pp2-fsdp2/L2/fp16/grad-scaler+2-microbatches")
class OverflowNotShared(TorchTrainer):
    """Each pipeline stage decides by itself whether the step overflowed."""

    def overflowed(self) -> bool:
        return False


@fault("layernorm-not-summed", "never-summed", "trained/tp2/L2/fp32/mlp")
class LayerNormNotSummed(TorchTrainer):
    """It treats a sequence-parallel LayerNorm's partial gradient as the whole one."""

    def sum_partial(self, grad: DTensor, parameter: DTensor) -> DTensor:
        return DTensor.from_local(grad.to_local(), parameter.device_mesh, parameter.placements)


@fault("tied-not-summed", "never-summed", "trained/pp2/L2/fp64/transformer+2-microbatches")
class TiedNotSummed(TorchTrainer):
    """The first and last stage each keep their own gradient of the tied embedding."""

    def sum_tied(self) -> None:
        """Do nothing, which is the fault."""


@fault("last-microbatch-not-synced", "never-summed", "trained/ddp2/L2/fp32/mlp+3-microbatches")
class LastMicrobatchNotSynced(TorchTrainer):
    """It stays in DDP's `no_sync` for the last microbatch too."""

    def syncing(self, wanted: bool) -> Any:
        return super().syncing(wanted and (self.job.microbatches == 1 or isinstance(self.wrapped[0], FSDPModule)))


@fault("expert-factor-missing", "gradient-factor", "trained/fsdp4-ep2/L2/fp32/moe")
class ExpertFactorMissing(TorchTrainer):
    """It lets FSDP average expert gradients over their own, smaller group."""

    def expert_divide(self) -> str:
        return "fsdp"

    def divide_experts(self, experts: FSDPModule) -> None:
        """Do nothing, which is the fault."""


@fault("expert-divide-after", "reduction-overflow", "trained/fsdp8-ep4/L2/fp32/expert-sum-overflows-fp16")
class ExpertDivideAfter(TorchTrainer):
    """It always sums expert gradients first and divides afterwards, even in fp16."""

    def expert_divide(self) -> str:
        return "after"


@fault("gradients-not-cleared", "stale", "trained/fsdp2/L2/fp32/mlp")
class GradientsNotCleared(TorchTrainer):
    """It never clears the gradients, so each step adds to the last."""

    def update(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()


@fault("clip-after-update", "not-scaled", "trained/ddp2/L2/fp32/mlp")
class ClipAfterUpdate(TorchTrainer):
    """It clips when the optimizer has already stepped."""

    def step(self, batches: Sequence[Batch]) -> Any:
        self.backward(batches)
        self.synchronise()
        self.unscale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        norm = self.clip()
        self.optimizer.zero_grad()
        return norm


@fault("clip-before-sync", "clipped-early", "trained/ddp2/L2/fp32/mlp")
class ClipBeforeSync(OnLocalGradients):
    """Under DDP, it clips each rank's own gradients and averages them afterwards."""

    def step(self, batches: Sequence[Batch]) -> Any:
        if self.job.context.layout.keys() != {"ddp"}:
            return super().step(batches)
        for batch in batches:
            with self.syncing(False):
                self.loss(batch, self.wrapped[0](batch.inputs)).backward()
        norm = self.clip()
        for grad in self.local_gradients():
            torch.distributed.all_reduce(grad.div_(self.job.data_ranks))
        self.update()
        return norm


@fault("trainer-logs-local-norm", "local-logged", "trained/fsdp2-cp2/L2/fp32/logged-norm")
class TrainerLogsLocalNorm(OnLocalGradients):
    """It clips rightly, and logs the norm of this rank's shards."""

    def clip(self) -> Any:
        self._local_norm = self.local_norm()
        return super().clip()

    def logged(self, norm: Any) -> float:
        return self._local_norm


@fault("frozen-parameters-trained", "stray-gradient", "trained/ddp2/L2/fp32/adapters")
class FrozenParametersTrained(TorchTrainer):
    """It makes new parameters when it wraps the model, and forgets which were frozen."""

    def setup(self, job: Job) -> None:
        job.model.requires_grad_(True)
        super().setup(job)


@fault("head-frozen", "lost-gradient", "trained/fsdp2/L2/fp32/mlp")
class HeadFrozen(TorchTrainer):
    """It freezes more than it was asked to."""

    def setup(self, job: Job) -> None:
        job.model.head.requires_grad_(False)
        super().setup(job)
