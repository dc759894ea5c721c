"""Reads the fp32 weights and gradients that Megatron's optimizers hold, by the names in the job's model."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from megatron.core.optimizer import ChainedOptimizer, DistributedOptimizer
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from clipcheck.adapters.megatron_layers import LocalWeight
from clipcheck.api import Context
from clipcheck.capture.frameworks import megatron

Snapshot = Mapping[Tensor, Tensor | None]
"""This gives, for each parameter that this rank updates, a copy of the elements that it updates."""


class Reader:
    """Takes snapshots, which needs no collective and so can be done around the clip, and puts them together later."""

    def __init__(self, held: Mapping[str, LocalWeight], chain: ChainedOptimizer, context: Context) -> None:
        self._held, self._context = held, context
        self._masters: dict[Tensor, Tensor] = {}
        """The tensor that an optimizer updates in the place of each parameter."""
        self._elements: dict[Tensor, slice] = {}
        self._spread: list[tuple[dist.ProcessGroup, list[Tensor]]] = []
        """Each is a group of ranks, and the parameters that a distributed optimizer has dealt out among them."""
        for optimizer in chain.chained_optimizers:
            if isinstance(optimizer, DistributedOptimizer) and not optimizer.is_stub_optimizer:
                self._add_shards(optimizer)
        if not self._spread:
            parameters = (parameter for weight in held.values() for parameter in weight.parameters)
            self._masters = {parameter: megatron.whole_master(parameter) for parameter in parameters}

    def _add_shards(self, optimizer: DistributedOptimizer) -> None:
        for parameter, master, elements in megatron.distributed_masters(optimizer):
            self._masters[parameter], self._elements[parameter] = master, elements
        if parameters := [parameter for buffer in optimizer.buffers for parameter in buffer.params]:
            self._spread.append((optimizer.data_parallel_group, parameters))

    def weights(self) -> Snapshot:
        """Return a snapshot of the weights."""
        return {parameter: master.detach().clone() for parameter, master in self._masters.items()}

    def gradients(self) -> Snapshot:
        """Return a snapshot of the gradients."""
        grads = {parameter: master.grad for parameter, master in self._masters.items()}
        return {parameter: None if grad is None else grad.clone() for parameter, grad in grads.items()}

    def by_name(self, snapshot: Snapshot) -> dict[str, Tensor]:
        """Return a snapshot as the tensors of the job's model. This is a collective."""
        gathered = self._gathered(snapshot) if self._spread else snapshot
        named = {}
        for name, held in self._held.items():
            if parts := [part for parameter in held.parameters if (part := gathered[parameter]) is not None]:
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
                if (shard := snapshot.get(parameter)) is not None:
                    part[self._elements[parameter]] = shard
            dist.all_reduce(flat, group=group)
        return gathered

    def _placed(self, values: Tensor, held: LocalWeight) -> Tensor:
        context = self._context
        mesh = context.expert_mesh if held.is_expert and context.expert_mesh is not None else context.mesh
        if mesh is None:
            return values
        dims = {"ep": 0} if held.tp_dim is None else {"ep": 0, "tp": held.tp_dim + held.is_expert}
        placements = [Shard(dims[axis]) if axis in dims else Replicate() for axis in mesh.mesh_dim_names or ()]
        return DTensor.from_local(values, mesh, placements)
