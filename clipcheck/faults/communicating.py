"""These clippers are right on forked CPU ranks over gloo, and wrong on real ranks or under NCCL's rules."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from clipcheck.adapters.control import Control
from clipcheck.faults.registry import fault


@fault("walks-a-set-of-names", "set-order", "planted/fsdp2-tp2/L2/fp32/basic")
class WalksASetOfNames(Control):
    """It reduces over the axes in the order of a set of their names, which depends on each rank's hash seed."""

    def reduce(self, power: Tensor, groups: Iterable[ProcessGroup]) -> Tensor:
        meshes = [mesh for mesh in (self.context.pp_mesh, self.context.expert_mesh, self.context.mesh) if mesh]
        axis_of = {mesh.get_group(axis): axis for mesh in meshes for axis in mesh.mesh_dim_names or ()}
        by_name = {axis_of[group]: group for group in groups}
        return super().reduce(power, [by_name[name] for name in set(by_name)])


@fault("reduces-a-cpu-tensor", "wrong-device", "planted/fsdp4/L2/fp32/basic", "sim")
class ReducesACpuTensor(Control):
    """It wraps a Python number in a new tensor, and forgets its device."""

    def reduce(self, power: Tensor, groups: Iterable[ProcessGroup]) -> Tensor:
        return super().reduce(torch.tensor(power.item(), dtype=torch.float64), groups)


@fault("cpu-zero-on-an-empty-stage", "wrong-device", "planted/pp3/L2/fp32/frozen-first-stage", "sim")
class CpuZeroOnAnEmptyStage(Control):
    """The norm of no gradients is a zero on the CPU, as torch's `get_total_norm([])` is."""

    def combine(self, powers: list[Tensor]) -> Tensor:
        has_gradients = any(parameter.grad is not None for parameter in self.context.facts)
        return super().combine(powers) if has_gradients else torch.zeros((), dtype=torch.float64)


@fault("accumulates-on-the-cpu", "wrong-device", "planted/ddp2/L2/fp32/basic", "sim")
class AccumulatesOnTheCpu(Control):
    """It adds each gradient's share, in place, to a total that starts on the CPU."""

    def combine(self, powers: list[Tensor]) -> Tensor:
        return torch.zeros((), dtype=torch.float64).add_(super().combine(powers))


@fault("reduces-a-strided-view", "non-contiguous-collective", "planted/fsdp4/L2/fp32/basic", "sim")
class ReducesAStridedView(Control):
    """It also reduces its counts for logging, which are a column of a table."""

    def across_stages(self, power: Tensor) -> Tensor:
        dist.all_reduce(power.new_zeros(2, 2)[:, 0])
        return super().across_stages(power)


@fault("reduce-op-differs-by-stage", "mismatched-collective", "planted/pp3/Linf/fp32/unused-last-stage", "sim")
class ReduceOpDiffersByStage(Control):
    """A stage without gradients takes a short cut, and always joins with SUM."""

    def across_stages(self, power: Tensor) -> Tensor:
        pp_mesh = self.context.pp_mesh
        if pp_mesh is None or any(parameter.grad is not None for parameter in self.context.facts):
            return super().across_stages(power)
        shared = power.new_zeros(2 if self.p == float("inf") else 1)
        dist.all_reduce(shared, dist.ReduceOp.SUM, pp_mesh.get_group())
        return shared[0]
