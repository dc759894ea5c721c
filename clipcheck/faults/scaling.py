"""These clippers find the right norm, and do the wrong thing with it."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from clipcheck.adapters.control import Control, local
from clipcheck.api import Context
from clipcheck.faults.registry import fault


@fault("clip-not-applied", "not-scaled", "planted/fsdp4/L2/fp32/basic")
class ClipNotApplied(Control):
    """It scales out of place, and drops the result."""

    def scale(self, parameters: list[Tensor], coefficient: float) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                local(parameter.grad).mul(coefficient)


@fault("generator-used-up", "not-scaled", "planted/fsdp4/L2/fp32/generator")
class GeneratorUsedUp(Control):
    """It walks the parameters once for the norm, and again to scale them."""

    def select(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        self._given = parameters
        return super().select(parameters)

    def scale(self, parameters: list[Tensor], coefficient: float) -> None:
        super().scale(list(self._given), coefficient)


@fault("clipped-group-by-group", "uneven", "planted/fsdp4/L2/fp32/basic")
class ClippedGroupByGroup(Control):
    """It clips each optimizer group, with and without weight decay, by its own norm."""

    def coefficient(self, norm: float, max_norm: float) -> float:
        self._max_norm = max_norm
        return super().coefficient(norm, max_norm)

    def scale(self, parameters: list[Tensor], coefficient: float) -> None:
        for decays in (True, False):
            group = [parameter for parameter in parameters if (parameter.dim() > 1) == decays]
            super().scale(group, self.coefficient(self.norm(group).item(), self._max_norm))


@fault("only-one-rank-clips", "uneven", "planted/fsdp2-tp2/L2/fp32/basic")
class OnlyOneRankClips(Control):
    """It scales only what it counted: a replicated LayerNorm on tp's first rank alone."""

    def scale(self, parameters: list[Tensor], coefficient: float) -> None:
        mesh = self.context.mesh
        if mesh is not None and "tp" in self.context.layout and mesh.get_local_rank("tp") > 0:
            parameters = [p for p in parameters if mesh.get_group("tp") in self.shard_groups(p)]
        super().scale(parameters, coefficient)


@fault("tied-copy-not-scaled", "uneven", "planted/pp3/L2/fp32/tied")
class TiedCopyNotScaled(Control):
    """It drops the second copy of a tied weight from the list, and so from the scaling too."""

    def select(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        return list(filter(self.counts, super().select(parameters)))


@fault("scales-a-contiguous-copy", "uneven", "planted/fsdp4/L2/fp32/non-contiguous")
class ScalesAContiguousCopy(Control):
    """It flattens before scaling, which copies a transposed gradient."""

    def scale(self, parameters: list[Tensor], coefficient: float) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                local(parameter.grad).reshape(-1).mul_(coefficient)


@fault("last-chunk-not-scaled", "uneven", "planted/ddp2/L2/fp32/many")
class LastChunkNotScaled(Control):
    """It scales in chunks of 128 tensors, and forgets the remainder after a full chunk."""

    def scale(self, parameters: list[Tensor], coefficient: float) -> None:
        if len(parameters) >= 128:
            parameters = parameters[: len(parameters) // 128 * 128]
        super().scale(parameters, coefficient)


@fault("scaled-twice", "scaled-twice", "planted/ddp2/L2/fp32/basic")
class ScaledTwice(Control):
    """Both the wrapper and the optimizer apply the coefficient."""

    def scale(self, parameters: list[Tensor], coefficient: float) -> None:
        super().scale(parameters + parameters, coefficient)


@fault("coefficient-not-capped", "threshold", "planted/fsdp4/L1/fp32/max-norm-above")
class CoefficientNotCapped(Control):
    """It always rescales to `max_norm`, upwards too."""

    def coefficient(self, norm: float, max_norm: float) -> float:
        return max_norm / (norm + self.eps)


@fault("max-norm-ignored", "threshold", "planted/ddp2/L2/fp32/basic")
class MaxNormIgnored(Control):
    """It clips to its own default of 1."""

    def coefficient(self, norm: float, max_norm: float) -> float:
        return super().coefficient(norm, 1.0)


@fault("zero-max-norm-skipped", "threshold", "planted/fsdp4/L2/fp32/max-norm-zero")
class ZeroMaxNormSkipped(Control):
    """It writes `if max_norm:` for `if max_norm is not None:`."""

    def coefficient(self, norm: float, max_norm: float) -> float:
        return super().coefficient(norm, max_norm) if max_norm else 1.0


@fault("near-threshold-skipped", "threshold", "planted/fsdp4/L2/fp32/max-norm-just-below")
class NearThresholdSkipped(Control):
    """It saves the multiplication when the coefficient is close to 1."""

    def coefficient(self, norm: float, max_norm: float) -> float:
        coefficient = super().coefficient(norm, max_norm)
        return 1.0 if coefficient > 0.999 else coefficient


@fault("wrong-epsilon", "epsilon", "planted/fsdp4/L2/fp32/near-eps")
class WrongEpsilon(Control):
    """It uses 1e-8, and declares 1e-6."""

    def coefficient(self, norm: float, max_norm: float) -> float:
        return min(max_norm / (norm + 1e-8), 1.0)


@fault("coefficient-in-bf16", "precision", "planted/fsdp4/L2/fp32/basic")
class CoefficientInBf16(Control):
    """It casts the coefficient to the compute dtype, not the gradient's."""

    def coefficient(self, norm: float, max_norm: float) -> float:
        return torch.tensor(super().coefficient(norm, max_norm)).bfloat16().item()


@fault("weights-scaled", "side-effect", "planted/ddp2/L2/fp32/basic")
class WeightsScaled(Control):
    """It scales the parameters, not their gradients."""

    def scale(self, parameters: list[Tensor], coefficient: float) -> None:
        for parameter in parameters:
            local(parameter).mul_(coefficient)


@fault("missing-gradients-filled", "side-effect", "planted/fsdp4/L2/fp32/unused")
class MissingGradientsFilled(Control):
    """It gives unused parameters zero gradients, after which the optimizer decays and moves them."""

    def norm(self, parameters: list[Tensor]) -> Tensor:
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return super().norm(parameters)


@fault("epsilon-for-each-rank", "epsilon", "planted/fsdp4/L2/fp64/basic")
class EpsilonForEachRank(Control):
    """It adds epsilon to each rank's share of the norm, as arithmetic on an unreduced DTensor does."""

    def coefficient(self, norm: float, max_norm: float) -> float:
        return min(max_norm / (norm + self.eps * dist.get_world_size() ** (1 / self.p)), 1.0)


@fault("returns-norm-after-clipping", "other-value", "planted/fsdp4/L2/fp32/basic")
class ReturnsNormAfterClipping(Control):
    """It clips rightly, and reports the norm that the gradients have afterwards."""

    def clip(  # type: ignore[override]
        self, parameters: Iterable[Tensor], max_norm: Any, norm_type: Any, context: Context
    ) -> Any:
        held = list(parameters)
        super().clip(held, max_norm, norm_type, context)
        return super().clip(held, None, norm_type, context)
