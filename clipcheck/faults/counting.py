"""These clippers count the wrong elements."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Shard

from clipcheck.adapters.control import Control, local
from clipcheck.faults.registry import fault

Groups = tuple[ProcessGroup, ...]


def _axis(parameter: Tensor, name: str) -> ProcessGroup | None:
    if isinstance(parameter, DTensor) and name in (parameter.device_mesh.mesh_dim_names or ()):
        return parameter.device_mesh.get_group(name)
    return None


@fault("replicated-over-counted", "over-counted", "planted/fsdp2-tp2/L2/fp32/basic")
class ReplicatedOverCounted(Control):
    """It sums every gradient over tp, the replicated ones too."""

    axis = "tp"

    def shard_groups(self, parameter: Tensor) -> Groups:
        groups, extra = super().shard_groups(parameter), _axis(parameter, self.axis)
        return groups if extra is None or extra in groups else (*groups, extra)


@fault("summed-over-replicas", "over-counted", "planted/ddp2-fsdp2/L2/fp32/basic")
class SummedOverReplicas(ReplicatedOverCounted):
    """It reduces over HSDP's replicate axis as well as its shard axis."""

    axis = "ddp"


@fault("summed-over-cp", "over-counted", "planted/fsdp2-cp2/L2/fp32/basic+cp-replicated")
class SummedOverCp(ReplicatedOverCounted):
    """It assumes that parameters are always sharded over cp."""

    axis = "cp"


@fault("tied-counted-twice", "over-counted", "planted/pp3/L2/fp32/tied")
class TiedCountedTwice(Control):
    """Each stage counts its copy of a tied weight."""

    def counts(self, parameter: Tensor) -> bool:
        return True


@fault("tied-never-counted", "left-out", "planted/pp3/L2/fp32/tied")
class TiedNeverCounted(Control):
    """Both copies of a tied weight are flagged as the duplicate."""

    def counts(self, parameter: Tensor) -> bool:
        return not self.context.facts[parameter].tied


@fault("stage-local-norm", "never-reduced", "planted/pp3/L2/fp32/basic")
class StageLocalNorm(Control):
    """Each pipeline stage clips by its own norm."""

    def across_stages(self, power: Tensor) -> Tensor:
        return power


@fault("experts-left-out", "left-out", "planted/fsdp4-ep2/L2/fp32/basic")
class ExpertsLeftOut(Control):
    """Experts are kept in a list of their own, which never reaches the norm."""

    def counts(self, parameter: Tensor) -> bool:
        return super().counts(parameter) and not self.context.facts[parameter].expert


@fault("experts-averaged", "under-counted", "planted/fsdp4-ep2/L2/fp32/plain-experts")
class ExpertsAveraged(Control):
    """It averages over the expert group, as if its ranks were replicas."""

    def reduce(self, power: Tensor, groups: Iterable[ProcessGroup]) -> Tensor:
        groups, mesh = list(groups), self.context.expert_mesh
        is_expert = mesh is not None and mesh.get_group("ep") in groups
        return super().reduce(power, groups) / (self.context.layout["ep"] if is_expert else 1)


@fault("shards-dropped-as-duplicates", "left-out", "planted/fsdp2-tp2-ep2/L2/fp32/basic")
class ShardsDroppedAsDuplicates(Control):
    """Whatever tp does not split is counted on tp's first rank alone, even experts that differ there."""

    def norm(self, parameters: list[Tensor]) -> Tensor:
        mesh, facts = self.context.mesh, self.context.facts
        is_later = mesh is not None and "tp" in self.context.layout and mesh.get_local_rank("tp") > 0
        self._dropped = {id(p.grad) for p in parameters if is_later and facts[p].expert}
        return super().norm(parameters)

    def values(self, grad: Tensor) -> Tensor:
        values = super().values(grad)
        return values * 0 if id(grad) in self._dropped else values


@fault("norm-of-partial", "partial-not-summed", "planted/fsdp2-tp2/L2/fp32/partial-norms")
class NormOfPartial(Control):
    """It treats the parts of a Partial gradient as if they were shards."""

    def values(self, grad: Tensor) -> Tensor:
        return local(grad)

    def shard_groups(self, parameter: Tensor) -> Groups:
        grad = parameter.grad
        if not isinstance(grad, DTensor):
            return super().shard_groups(parameter)
        return tuple(grad.device_mesh.get_group(i) for i, p in enumerate(grad.placements) if not p.is_replicate())


class _SomePlacements(Control):
    def splits(self, placement: Any) -> bool:
        """Return whether this placement is taken for a shard."""
        raise NotImplementedError

    def shard_groups(self, parameter: Tensor) -> Groups:
        if not isinstance(parameter, DTensor):
            return super().shard_groups(parameter)
        return tuple(parameter.device_mesh.get_group(i) for i, p in enumerate(parameter.placements) if self.splits(p))


@fault("strided-shard-missed", "never-reduced", "planted/fsdp2-tp2/L2/fp32/basic")
class StridedShardMissed(_SomePlacements):
    """It tests for `Shard` by type, which `_StridedShard` is not."""

    def splits(self, placement: Any) -> bool:
        return type(placement) is Shard


@fault("only-dim-0-shards", "never-reduced", "planted/fsdp4/L2/fp32/other-dims")
class OnlyDimZeroShards(_SomePlacements):
    """It recognises a shard only on dim 0."""

    def splits(self, placement: Any) -> bool:
        return getattr(placement, "dim", None) == 0


@fault("first-shard-axis-only", "never-reduced", "planted/fsdp2-tp2/L2/fp32/basic")
class FirstShardAxisOnly(Control):
    """It stops at the first axis that shards a gradient."""

    def shard_groups(self, parameter: Tensor) -> Groups:
        return super().shard_groups(parameter)[:1]


@fault("plain-shards-taken-as-whole", "never-reduced", "planted/fsdp4/L2/fp32/plain-shards")
class PlainShardsTakenAsWhole(Control):
    """It reads sharding from placements alone."""

    def shard_groups(self, parameter: Tensor) -> Groups:
        return super().shard_groups(parameter) if isinstance(parameter, DTensor) else ()


@fault("plain-summed-over-world", "over-counted", "planted/ddp2/L2/fp32/basic")
class PlainSummedOverWorld(Control):
    """It takes every plain tensor for a flat shard."""

    def shard_groups(self, parameter: Tensor) -> Groups:
        mesh = self.context.mesh
        if isinstance(parameter, DTensor) or mesh is None:
            return super().shard_groups(parameter)
        return tuple(mesh.get_all_groups())


@fault("vectors-left-out", "left-out", "planted/fsdp4/L2/fp32/basic")
class VectorsLeftOut(Control):
    """It reuses the weight-decay filter, which drops biases and norm weights."""

    def counts(self, parameter: Tensor) -> bool:
        return super().counts(parameter) and parameter.dim() != 1


@fault("scalars-left-out", "left-out", "planted/fsdp4/L2/fp32/scalars")
class ScalarsLeftOut(Control):
    """It tests `grad.shape` for emptiness, which a scalar's is."""

    def counts(self, parameter: Tensor) -> bool:
        return super().counts(parameter) and bool(parameter.shape)


@fault("norm-of-base-buffer", "trigger", "planted/fsdp4/L2/fp32/flat-bucket")
class NormOfBaseBuffer(Control):
    """It reads a gradient's storage from its start, whatever the view's offset."""

    def values(self, grad: Tensor) -> Tensor:
        values = super().values(grad)
        return values.as_strided(values.shape, values.stride(), 0)


@fault("gradless-rank-returns-early", "deadlock", "planted/pp3/L2/fp32/frozen-first-stage")
class GradlessRankReturnsEarly(Control):
    """A rank with nothing to clip skips the collectives."""

    def norm(self, parameters: list[Tensor]) -> Tensor:
        has_gradients = any(parameter.grad is not None for parameter in parameters)
        return super().norm(parameters) if has_gradients else self.combine([])


@fault("unused-expert-skips-collective", "deadlock", "planted/fsdp4-ep2/L2/fp32/unused-expert")
class UnusedExpertSkipsCollective(Control):
    """It builds its buckets from the parameters that have a gradient on this rank."""

    def select(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        return [parameter for parameter in parameters if parameter.grad is not None]


@fault("one-mesh-only", "raises", "planted/fsdp4-ep2/L2/fp32/basic")
class OneMeshOnly(Control):
    """It stacks the gradients' norms as DTensors, which cannot cross meshes."""

    def norm(self, parameters: list[Tensor]) -> Tensor:
        sum(parameter.grad.sum() for parameter in parameters if parameter.grad is not None)
        return super().norm(parameters)


@fault("empty-shard-raises", "raises", "planted/fsdp4/Linf/fp32/empty-shards")
class EmptyShardRaises(Control):
    """It takes the maximum of a shard without asking whether it has elements."""

    def values(self, grad: Tensor) -> Tensor:
        values = super().values(grad)
        return values.abs().max() if self.p == float("inf") else values


@fault("dtype-differs-by-stage", "mismatched-collective", "planted/pp3/L2/bf16+fp32/dtype-by-stage")
class DtypeDiffersByStage(Control):
    """It reduces across stages in a dtype that each stage picks from its own gradients."""

    def across_stages(self, power: Tensor) -> Tensor:
        is_narrow = any(parameter.element_size() == 2 for parameter in self.context.facts)
        return super().across_stages(power.float() if is_narrow else power).double()


@fault("norm-on-rank-0-only", "no-norm", "planted/ddp2/L2/fp32/basic")
class NormOnRankZeroOnly(Control):
    """It returns the norm only where it expects it to be logged."""

    def clip(self, parameters: Any, max_norm: Any, norm_type: Any, context: Any, *_: Any, **__: Any) -> Any:
        norm = super().clip(parameters, max_norm, norm_type, context)
        return None if dist.get_rank() else norm


@fault("norms-of-parts-added", "partial-not-summed", "planted/ddp2/L2/fp32/partial-data")
class NormsOfPartsAdded(Control):
    """It takes the norm of each Partial part, and lets the Partial placement add those norms up."""

    def values(self, grad: Tensor) -> Tensor:
        if not isinstance(grad, DTensor) or not all(p.is_partial() for p in grad.placements):
            return super().values(grad)
        norm = torch.linalg.vector_norm(grad.to_local().double(), self.p)
        return DTensor.from_local(norm, grad.device_mesh, grad.placements).full_tensor()
