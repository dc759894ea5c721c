"""These clippers are right on the obvious inputs, and each is wrong on one other kind."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from clipcheck.adapters.control import Control, local
from clipcheck.faults.counting import Groups, ReplicatedOverCounted
from clipcheck.faults.registry import fault


@fault("average-taken-for-a-sum", "reduce-op", "planted/fsdp2-tp2/L2/fp32/partial-avg")
class AverageTakenForASum(Control):
    """It adds the terms of every Partial gradient, whatever its reduce op."""

    def values(self, grad: Tensor) -> Tensor:
        if isinstance(grad, DTensor):
            added = [Partial() if place.is_partial() else place for place in grad.placements]
            grad = DTensor.from_local(local(grad), grad.device_mesh, added, shape=grad.shape, stride=grad.stride())
        return super().values(grad)


@fault("norms-twice-in-16-bits", "over-counted", "planted/fsdp2-tp2/L2/bf16/dominant-norms")
class NormsTwiceIn16Bits(ReplicatedOverCounted):
    """Its path for 16-bit gradients sums the norm weights over tp, along which they are replicated."""

    def shard_groups(self, parameter: Tensor) -> Groups:
        if parameter.element_size() == 2 and parameter.dim() == 1:
            return super().shard_groups(parameter)
        return Control.shard_groups(self, parameter)


@fault("coordinates-from-the-rank", "left-out", "planted/fsdp2-tp2/L2/fp32/transposed-mesh")
class CoordinatesFromTheRank(Control):
    """It counts a replica on its first rank alone, and finds that rank as if init_device_mesh had made the mesh."""

    def shard_groups(self, parameter: Tensor) -> Groups:
        mesh = self.context.mesh
        self._is_first = True
        if not isinstance(parameter.grad, DTensor) or mesh is None or parameter.grad.device_mesh != mesh:
            return super().shard_groups(parameter)
        for axis, place in enumerate(parameter.grad.placements):
            index = dist.get_rank() // math.prod(mesh.shape[axis + 1 :]) % mesh.size(axis)
            if index > 0 and (place.is_replicate() or place.is_partial()):
                self._is_first = False
        return tuple(mesh.get_all_groups())

    def power(self, values: Tensor) -> Tensor:
        return super().power(values) * self._is_first if not math.isinf(self.p) else super().power(values)


@fault("axes-found-by-name", "never-reduced", "planted/fsdp2-tp2/L2/fp32/unnamed-mesh")
class AxesFoundByName(Control):
    """It walks the names of a mesh's dims, and so finds no axis in a mesh that has none."""

    def shard_groups(self, parameter: Tensor) -> Groups:
        if isinstance(parameter, DTensor) and not parameter.device_mesh.mesh_dim_names:
            return ()
        return super().shard_groups(parameter)


@fault("placed-as-the-weight", "never-reduced", "planted/fsdp2-tp2/L2/fp32/weight-replicated")
class PlacedAsTheWeight(Control):
    """It reads the placements from the parameter, not from its gradient."""

    def shard_groups(self, parameter: Tensor) -> Groups:
        return super().shard_groups(parameter.detach() if isinstance(parameter, DTensor) else parameter)


@fault("measured-in-the-weights-dtype", "trigger", "planted/fsdp2-tp2/L2/fp32/weight-in-bf16")
class MeasuredInTheWeightsDtype(Control):
    """It casts each gradient to its parameter's dtype before it measures it."""

    def counts(self, parameter: Tensor) -> bool:
        self._dtype = parameter.dtype
        return super().counts(parameter)

    def values(self, grad: Tensor) -> Tensor:
        return super().values(grad).to(self._dtype)


@fault("imaginary-part-dropped", "trigger", "planted/fsdp2-tp2/L2/fp32/complex")
class ImaginaryPartDropped(Control):
    """It widens with `.double()`, which keeps only the real part."""

    def power(self, values: Tensor) -> Tensor:
        return super().power(values.real if values.is_complex() else values)


@fault("frozen-gradients-skipped", "left-out", "planted/fsdp2-tp2/L2/fp32/frozen-with-gradient")
class FrozenGradientsSkipped(Control):
    """It goes by `requires_grad`, where torch and every optimizer go by `grad`."""

    def select(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        return [parameter for parameter in parameters if parameter.requires_grad]


@fault("high-dims-left-out", "left-out", "planted/fsdp2-tp2/L2/fp32/six-dims")
class HighDimsLeftOut(Control):
    """It sorts the parameters into lists for up to five dims."""

    def counts(self, parameter: Tensor) -> bool:
        return super().counts(parameter) and parameter.dim() <= 5


@fault("remainder-of-chunks-dropped", "trigger", "planted/fsdp2-tp2/L2/fp32/millions")
class RemainderOfChunksDropped(Control):
    """It widens a large shard a chunk at a time, and forgets what is left after the last whole chunk."""

    def power(self, values: Tensor) -> Tensor:
        chunk = 1 << 20
        return super().power(values.flatten()[: values.numel() // chunk * chunk] if values.numel() > chunk else values)


@fault("norm-type-truncated", "exponent", "planted/fsdp2-tp2/L1.5/fp32/fractional-norm")
class NormTypeTruncated(Control):
    """It takes a finite `norm_type` for a whole number."""

    def order(self, norm_type: Any) -> float:
        p = float(norm_type)
        return p if math.isinf(p) else float(int(p))


@fault("result-buffer-reused", "side-effect", "planted/fsdp2-tp2/L2/fp32/kept-norm")
class ResultBufferReused(Control):
    """It returns the same tensor from every call, so that a list of logged norms holds only the last."""

    buffer: Tensor | None = None

    def root(self, power: Tensor) -> Tensor:
        if self.buffer is None:
            self.buffer = torch.empty_like(power)
        return self.buffer.copy_(super().root(power))
