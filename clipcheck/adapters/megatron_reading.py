"""Reads the fp32 weights and gradients that Megatron's optimizers hold, by the names in the job's model."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core.optimizer import ChainedOptimizer, DistributedOptimizer
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from clipcheck.adapters.megatron_layers import Held
from clipcheck.api import Context

Snapshot = Mapping[Tensor, Tensor | None]
"""This gives, for each parameter that this rank updates, a copy of the elements that it updates."""


class _Main(NamedTuple):
    """Holds the tensor that an optimizer updates in the place of a parameter, and says which elements those are."""

    tensor: Tensor
    elements: slice = slice(None)


class Reader:
    """Takes snapshots, which needs no collective and so can be done around the clip, and puts them together later."""

    def __init__(self, held: Mapping[str, Held], chain: ChainedOptimizer, context: Context) -> None:
        self._held, self._context = held, context
        self._mains: dict[Tensor, _Main] = {}
        self._spread: list[tuple[dist.ProcessGroup, list[Tensor]]] = []
        """Each is a group of ranks, and the parameters that a distributed optimizer has dealt out among them."""
        for optimizer in chain.chained_optimizers:
            if isinstance(optimizer, DistributedOptimizer) and not optimizer.is_stub_optimizer:
                self._add_shards(optimizer)
        if not self._spread:
            parameters = (parameter for each in held.values() for parameter in each.parameters)
            self._mains = {each: _Main(getattr(each, "main_param", each)) for each in parameters}

    def _add_shards(self, optimizer: DistributedOptimizer) -> None:
        for parameter, (group, index) in optimizer.model_param_group_index_map.items():
            own = optimizer._get_model_param_range_map(parameter)["param"]
            self._mains[parameter] = _Main(optimizer.param_groups[group]["params"][index], slice(own.start, own.end))
        if parameters := [parameter for buffer in optimizer.buffers for parameter in buffer.params]:
            self._spread.append((optimizer.data_parallel_group, parameters))

    def weights(self) -> Snapshot:
        """Return a snapshot of the weights."""
        return {parameter: main.tensor.detach().clone() for parameter, main in self._mains.items()}

    def gradients(self) -> Snapshot:
        """Return a snapshot of the gradients."""
        grads = {parameter: main.tensor.grad for parameter, main in self._mains.items()}
        return {parameter: None if grad is None else grad.clone() for parameter, grad in grads.items()}

    def by_name(self, snapshot: Snapshot) -> dict[str, Tensor]:
        """Return a snapshot as the tensors of the job's model. This is a collective."""
        gathered = self._gathered(snapshot) if self._spread else snapshot
        named = {}
        for name, held in self._held.items():
            if parts := [part for each in held.parameters if (part := gathered[each]) is not None]:
                named[name] = self._placed(torch.stack(parts) if held.is_expert else parts[0], held)
        return named

    def _gathered(self, snapshot: Snapshot) -> Snapshot:
        """Each element is on one rank of a group, and the others add zeros to it."""
        gathered: dict[Tensor, Tensor] = {}
        for group, parameters in self._spread:
            sizes = [parameter.numel() for parameter in parameters]
            flat = torch.zeros(sum(sizes), dtype=torch.float32, device=self._context.device)
            for parameter, part in zip(parameters, flat.split(sizes), strict=True):
                gathered[parameter] = part.view(parameter.shape)
                if (own := snapshot.get(parameter)) is not None:
                    part[self._mains[parameter].elements] = own
            dist.all_reduce(flat, group=group)
        return gathered

    def _placed(self, values: Tensor, held: Held) -> Tensor:
        context = self._context
        mesh = context.expert_mesh if held.is_expert and context.expert_mesh is not None else context.mesh
        if mesh is None:
            return values
        dims = {"ep": 0} if held.tp_dim is None else {"ep": 0, "tp": held.tp_dim + held.is_expert}
        placements = [Shard(dims[axis]) if axis in dims else Replicate() for axis in mesh.mesh_dim_names or ()]
        return DTensor.from_local(values, mesh, placements)
