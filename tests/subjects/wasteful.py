"""Right clips in many styles. Some deserve advice, and their neighbours only look as if they did."""

import functools
import math

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from clipcheck.adapters.control import Control, local


class PerTensor(Control):
    def norm(self, parameters):
        powers = [self.reduce(self.power(self.values(each.grad)), self.shard_groups(each)) for each in parameters]
        return self.root(self.across_stages(self.combine(powers)))


class PerTensorFunctional(PerTensor):
    def reduce(self, power, groups):
        for group in groups:
            power = funcol.all_reduce(power, "max" if math.isinf(self.p) else "sum", group) + 0
        return power


class PerTensorCompiled(PerTensorFunctional):
    reduce = torch.compile(PerTensorFunctional.reduce, backend="aot_eager")


class PerTensorDTensor(Control):
    def norm(self, parameters):
        norms = [torch.linalg.vector_norm(each.grad, self.p).full_tensor() for each in parameters]
        return self.root(self.across_stages(self.combine([self.power(norm) for norm in norms])))


class FullTensors(Control):
    def shard_groups(self, parameter):
        return ()

    def values(self, grad):
        return grad.full_tensor() if isinstance(grad, DTensor) else grad


class _OnWorld(Control):
    """For a layout with one axis, which shards every gradient."""

    def norm(self, parameters):
        return self.root(self.total([local(each.grad).flatten() for each in parameters]))

    def powers(self, shards):
        return torch.stack([self.power(shard) for shard in shards])


class GathersFlat(_OnWorld):
    def total(self, shards):
        flat = torch.cat(shards)
        parts = [torch.empty_like(flat) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, flat, async_op=True).wait()
        return self.power(torch.cat(parts))


class ReducesSquares(_OnWorld):
    def total(self, shards):
        squares = torch.cat(shards).double() ** self.p
        dist.all_reduce(squares)
        return squares.sum()


class GathersObjects(_OnWorld):
    def total(self, shards):
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, [shard.cpu() for shard in shards])
        return self.power(torch.cat([shard for part in parts for shard in part]))


class GathersNorms(_OnWorld):
    def total(self, shards):
        return funcol.all_gather_tensor(self.powers(shards), 0, dist.group.WORLD).sum()


class GathersNormObjects(_OnWorld):
    def total(self, shards):
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, [self.power(shard).cpu() for shard in shards])
        return sum(power for part in parts for power in part)


class Coalesced(_OnWorld):
    def total(self, shards):
        return sum(funcol.all_reduce_coalesced(list(self.powers(shards)), "sum", dist.group.WORLD))


class FixedBuffer(_OnWorld):
    """Sends more than the gradients hold, in more collectives than there are tensors, whatever the model."""

    def total(self, shards):
        buffer = torch.zeros(4096, dtype=torch.float64, device=self.context.device)
        buffer[: len(shards)] = self.powers(shards)
        for piece in buffer.chunk(16):
            dist.all_reduce(piece)
        return buffer.sum()


class ChecksOnce(Control):
    """Gathers each gradient in its first call only."""

    has_checked = False

    def norm(self, parameters):
        if not self.has_checked:
            self.has_checked = all(each.grad.full_tensor().shape == each.shape for each in parameters)
        return super().norm(parameters)


class NewGroup(_OnWorld):
    def group(self):
        return dist.new_group()

    def total(self, shards):
        return self.reduce(self.powers(shards).sum(), [self.group()])


class NewMesh(NewGroup):
    def group(self):
        return init_device_mesh(self.context.device, (1, dist.get_world_size())).get_group(1)


class DestroysItsGroup(_OnWorld):
    def total(self, shards):
        group = dist.new_group(list(range(dist.get_world_size())))
        power = self.reduce(self.powers(shards).sum(), [group])
        dist.destroy_process_group(group)
        return power


class KeepsItsGroup(NewGroup):
    @functools.cached_property
    def kept(self):
        return dist.new_group()

    def group(self):
        return self.kept


class WastefulAndWrong(FullTensors):
    def coefficient(self, norm, max_norm):
        return 1.0


class RefusesWideWeights(FullTensors):
    def select(self, parameters):
        held = super().select(parameters)
        assert all(each.numel() < 1000 for each in held)
        return held


class _Rounds(Control):
    def select(self, parameters):
        held = super().select(parameters)
        self.dtype = held[0].dtype
        return held


class RoundsEachStage(_Rounds):
    def across_stages(self, power):
        return super().across_stages(self.power(self.root(power).to(self.dtype)))


class ReducesIn16Bits(_Rounds):
    def across_stages(self, power):
        return super().across_stages(power.to(self.dtype))


class RoundsEachTensor(_Rounds):
    def power(self, values):
        return super().power(torch.linalg.vector_norm(values, self.p))


class RoundsAtTheEnd(_Rounds):
    def root(self, power):
        return super().root(power).to(self.dtype)
