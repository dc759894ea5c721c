"""These clippers count the right elements, and compute the wrong norm from them."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from clipcheck.adapters.control import Control, local
from clipcheck.faults.registry import fault


@fault("inf-root", "constant", "planted/fsdp4/Linf/fp32/basic")
class InfRoot(Control):
    """It takes the 1/p root for the inf norm too, which always gives 1."""

    def root(self, power: Tensor) -> Tensor:
        return power ** (1 / self.p)


@fault("always-squares", "exponent", "planted/fsdp4/L1/fp32/basic")
class AlwaysSquares(Control):
    """It sums squares for every finite p, so that L1 is a sum of squares."""

    def power(self, values: Tensor) -> Tensor:
        return super().power(values) if math.isinf(self.p) else values.double().square().sum()


@fault("always-sqrt", "exponent", "planted/fsdp4/L3/fp32/basic")
class AlwaysSqrt(Control):
    """It takes a square root for every p above 1."""

    def root(self, power: Tensor) -> Tensor:
        return power.sqrt() if 1 < self.p < math.inf else power


@fault("norm-type-ignored", "exponent", "planted/ddp2/L1/fp32/basic")
class NormTypeIgnored(Control):
    """It never passes `norm_type` on."""

    def order(self, norm_type: Any) -> float:
        return 2.0


@fault("string-inf-is-l2", "exponent", "planted/fsdp4/Linf/fp32/string-inf")
class StringInfIsL2(Control):
    """It falls back to its default for a norm type that is not a number."""

    def order(self, norm_type: Any) -> float:
        return 2.0 if isinstance(norm_type, str) else norm_type


@fault("no-absolute-value", "sign", "planted/fsdp4/Linf/fp32/negative")
class NoAbsoluteValue(Control):
    """It takes the largest element, not the largest size."""

    def power(self, values: Tensor) -> Tensor:
        return values.double().max() if math.isinf(self.p) else super().power(values)


@fault("inf-summed-over-ranks", "reduce-op", "planted/fsdp4/Linf/fp32/basic")
class InfSummedOverRanks(Control):
    """It leaves `all_reduce` at its default, SUM, for the inf norm."""

    def reduce(self, power: Tensor, groups: Iterable[ProcessGroup]) -> Tensor:
        for group in groups:
            dist.all_reduce(power, group=group)
        return power


@fault("stage-norms-added", "reduce-op", "planted/pp3/L2/fp32/basic")
class StageNormsAdded(Control):
    """It adds the stages' norms, not their powers."""

    def across_stages(self, power: Tensor) -> Tensor:
        return super().across_stages(power) if math.isinf(self.p) else super().across_stages(self.root(power)) ** self.p


@fault("max-drops-nan", "nan-lost", "planted/fsdp4/Linf/fp32/nan-on-rank-3")
class MaxDropsNan(Control):
    """It trusts the backend's MAX with a NaN."""

    def reduce(self, power: Tensor, groups: Iterable[ProcessGroup]) -> Tensor:
        for group in groups:
            dist.all_reduce(power, dist.ReduceOp.MAX if math.isinf(self.p) else dist.ReduceOp.SUM, group)
        return power


@fault("python-max-drops-nan", "nan-lost", "planted/ddp2/Linf/fp32/nan-in-head.weight")
class PythonMaxDropsNan(Control):
    """It uses Python's `max`, which keeps a NaN only if it comes first."""

    def combine(self, powers: list[Tensor]) -> Tensor:
        if powers and math.isinf(self.p):
            powers = [max(powers, key=float)]
        return super().combine(powers)


@fault("nonfinite-is-minus-one", "nan-lost", "planted/fsdp4/L2/fp32/nan-on-rank-0")
class NonfiniteIsMinusOne(Control):
    """It signals overflow with a norm of -1, which then flips every gradient's sign."""

    def root(self, power: Tensor) -> Tensor:
        return super().root(power).nan_to_num(-1.0, -1.0)


@fault("error-if-nonfinite-ignored", "nonfinite-ignored", "planted/ddp2/L2/fp32/nan-error-if-nonfinite-on")
class ErrorIfNonfiniteIgnored(Control):
    """It accepts the flag, and does not pass it on."""

    def clip(
        self,
        parameters: Any,
        max_norm: Any,
        norm_type: Any,
        context: Any,
        error_if_nonfinite: bool = False,
        foreach: Any = None,
    ) -> Any:
        return super().clip(parameters, max_norm, norm_type, context)


@fault("fp16-squares", "overflow", "planted/fsdp4/L2/fp16/squares-overflow")
class Fp16Squares(Control):
    """It holds each shard's power in the gradients' dtype."""

    def power(self, values: Tensor) -> Tensor:
        return super().power(values).to(values.dtype).double()


@fault("fp16-squares-underflow", "underflow", "planted/fsdp4/L2/fp16/squares-underflow")
class Fp16SquaresUnderflow(Control):
    """It raises to the power first, and widens afterwards."""

    def power(self, values: Tensor) -> Tensor:
        return super().power(values) if math.isinf(self.p) else values.abs().pow(self.p).double().sum()


@fault("norm-in-bf16", "precision", "planted/fsdp4/L2/fp32/basic")
class NormInBf16(Control):
    """It returns, and clips by, a norm in the model's compute dtype."""

    def root(self, power: Tensor) -> Tensor:
        return super().root(power).bfloat16().double()


@fault("gradients-cast-to-bf16", "precision", "planted/fsdp4/Linf/fp32/rough")
class GradientsCastToBf16(Control):
    """It measures the copy that was made for a 16-bit reduction."""

    def values(self, grad: Tensor) -> Tensor:
        return super().values(grad).bfloat16()


@fault("bf16-running-sum", "precision", "planted/ddp2/L1/bf16/many")
class Bf16RunningSum(Control):
    """It adds one tensor at a time in the gradients' dtype, where a long sum stalls."""

    def power(self, values: Tensor) -> Tensor:
        return super().power(values).to(torch.bfloat16 if values.dtype == torch.bfloat16 else torch.float64)

    def combine(self, powers: list[Tensor]) -> Tensor:
        if powers and not math.isinf(self.p):
            powers = [sum(powers[1:], powers[0]).double()]
        return super().combine(powers)


@fault("epsilon-under-the-root", "epsilon", "planted/fsdp4/L2/fp32/zeros")
class EpsilonUnderTheRoot(Control):
    """It guards the square root with an epsilon of its own."""

    def root(self, power: Tensor) -> Tensor:
        return super().root(power + 1e-12)


@fault("local-norm-logged", "local-logged", "planted/fsdp4/L2/fp32/basic")
class LocalNormLogged(Control):
    """It clips rightly, and logs the value from before the reduction."""

    def norm(self, parameters: list[Tensor]) -> Tensor:
        shards = [local(p.grad) for p in parameters if p.grad is not None]
        self._own = self.root(self.combine([self.power(shard) for shard in shards if shard.numel()]))
        return super().norm(parameters)

    def logged(self, norm: Any) -> float:
        return float(self._own)


@fault("accumulator-not-reset", "stale", "planted/fsdp4/L2/fp32/repeated")
class AccumulatorNotReset(Control):
    """It keeps its accumulator between calls to save an allocation, and never clears it."""

    total: Tensor | None = None

    def root(self, power: Tensor) -> Tensor:
        self.total = power if self.total is None else self.combine([self.total, power])
        return super().root(self.total)


@fault("parameter-list-cached", "stale", "planted/fsdp4/L2/fp32/gradients-appear")
class ParameterListCached(Control):
    """It decides on its first call which parameters have gradients."""

    counted: set[Tensor] | None = None

    def norm(self, parameters: list[Tensor]) -> Tensor:
        if self.counted is None:
            self.counted = {parameter for parameter in parameters if parameter.grad is not None}
        return super().norm(parameters)

    def power(self, values: Tensor) -> Tensor:
        power = super().power(values)
        return power if self._is_counted else power * 0

    def shard_groups(self, parameter: Tensor) -> tuple[ProcessGroup, ...]:
        self._is_counted = parameter in (self.counted or ())
        return super().shard_groups(parameter)


@fault("order-differs-by-rank", "rank-rounding", "planted/ddp2/L2/fp32/rough")
class OrderDiffersByRank(Control):
    """Odd ranks add in fp32 and in another order, as iterating over a set can make them."""

    def combine(self, powers: list[Tensor]) -> Tensor:
        is_odd = dist.get_rank() % 2 == 1 and all(p.element_size() < 8 for p in self.context.facts)
        return super().combine([power.float() for power in reversed(powers)] if is_odd else powers).double()
