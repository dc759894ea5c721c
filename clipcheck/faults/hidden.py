"""These trainers show no gradients, as FSDP1 and ZeRO do not, so their faults must be read off the update."""

import dataclasses
from typing import Any

from torch import Tensor

from clipcheck.api import Batch, Job
from clipcheck.faults.registry import fault
from clipcheck.faults.steps import OnLocalGradients


class _Hidden(OnLocalGradients):
    def setup(self, job: Job) -> None:
        super().setup(dataclasses.replace(job, before_clip=lambda _: None, after_clip=lambda _: None))

    def measure(self) -> float:
        """Return the right norm, and change nothing."""
        return float(self.clip_some(self.parameters.values(), None))

    def scale_for(self, norm: float) -> None:
        for grad in self.local_gradients():
            grad.mul_(min(self.job.max_norm / (norm + self.eps), 1))


@fault("hidden-shard-norm", "never-reduced", "trained/fsdp2/L2/fp32/mlp-inactive")
class HiddenShardNorm(_Hidden):
    """Each rank clips its shards by their own norm, and returns that."""

    def clip(self) -> Any:
        norm = self.local_norm()
        self.scale_for(norm)
        return norm


@fault("hidden-shard-norm-right-log", "never-reduced", "trained/fsdp2/L2/fp32/mlp")
class HiddenShardNormRightLog(HiddenShardNorm):
    """Each rank clips its shards by their own norm. The norm is reduced only for the log."""

    def clip(self) -> Any:
        norm = self.measure()
        super().clip()
        return norm


@fault("hidden-gradients-summed", "gradient-factor", "trained/fsdp2/L2/fp32/mlp")
class HiddenGradientsSummed(_Hidden):
    """Its gradients are summed over the ranks, not averaged. The clip cancels that, and only the norm shows it."""

    def loss(self, batch: Batch, output: Tensor) -> Tensor:
        return super().loss(batch, output) * self.job.data_ranks


@fault("hidden-norm-multiplied", "other-value", "trained/fsdp2/L2/fp32/mlp")
class HiddenNormMultiplied(_Hidden):
    """Its steps are right. It returns the very norms that `hidden-gradients-summed` does."""

    def clip(self) -> Any:
        return super().clip() * self.job.data_ranks


@fault("hidden-norm-over-counted", "over-counted", "trained/ddp2/L2/fp32/mlp")
class HiddenNormOverCounted(_Hidden):
    """It adds the squares of all replicas, and clips by that norm."""

    def clip(self) -> Any:
        norm = self.measure() * self.job.context.layout.get("ddp", 1) ** (1 / float(self.job.norm_type))
        self.scale_for(norm)
        return norm


@fault("hidden-norm-one-step-late", "stale", "trained/fsdp2/L2/fp32/mlp.clips-odd")
class HiddenNormOneStepLate(_Hidden):
    """It returns this step's norm, and clips by that of the step before, which is 0 at first."""

    _earlier = 0.0

    def clip(self) -> Any:
        norm = self.measure()
        self.scale_for(self._earlier)
        self._earlier = norm
        return norm


@fault("hidden-zero-over-zero", "nonfinite-scaling", "trained/fsdp2/L2/fp32/mlp.clips-odd.zero-gradients")
class HiddenZeroOverZero(_Hidden):
    """It gives the gradients the length that they should have by dividing by their norm, also when that is 0."""

    def clip(self) -> Any:
        norm = self.measure()
        self.scale_for(norm)
        if norm == 0:
            for grad in self.local_gradients():
                grad.div_(norm)
        return norm


@fault("hidden-groups-clipped-apart", "uneven", "trained/fsdp2/L2/fp32/mlp.clips-odd+2-groups")
class HiddenGroupsClippedApart(_Hidden):
    """It clips each of the optimizer's groups by that group's norm."""

    def clip(self) -> Any:
        norm = self.measure()
        for group in self.optimizer.param_groups:
            self.clip_some(group["params"], self.job.max_norm)
        return norm
