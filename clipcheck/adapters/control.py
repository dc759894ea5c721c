"""The control is a right clipper. It passes every case, which proves that each can be passed.

It works from local shards and never gathers a gradient. Each decision is a method of its own, so that
a wrong implementation can be written as a change to one of them.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Replicate

from clipcheck.api import Clipper, Context


def local(tensor: Tensor) -> Tensor:
    """Return this rank's elements of a DTensor, or a plain tensor as it is."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gradient_or_weight(parameter: Tensor) -> Tensor:
    """Return the tensor whose placements count. A gradient need not be placed as its weight is."""
    return parameter if parameter.grad is None else parameter.grad


def shard_groups(parameter: Tensor, context: Context) -> tuple[ProcessGroup, ...]:
    """Return the groups whose ranks hold different elements of a parameter's gradient."""
    tensor = gradient_or_weight(parameter)
    if isinstance(tensor, DTensor):
        axes = [i for i, p in enumerate(tensor.placements) if not (p.is_replicate() or p.is_partial())]
        return tuple(tensor.device_mesh.get_group(axis) for axis in axes)
    mesh = context.facts[parameter].split_over
    return () if mesh is None else tuple(mesh.get_all_groups())


class Control(Clipper):
    """Clips by a norm that it accumulates in float64, counting each element once."""

    package = "clipcheck"
    measures = True

    context: Context
    p: float

    @torch.no_grad()
    def clip(
        self,
        parameters: Iterable[Tensor],
        max_norm: Any,
        norm_type: Any,
        context: Context,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Any:
        """Clip in place, and return the norm. With `max_norm=None`, only measure it."""
        self.context, self.p = context, self.order(norm_type)
        held = self.select(parameters)
        norm = self.norm(held)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(f"the gradient norm is {norm.item()}")
        if max_norm is not None:
            self.scale(held, self.coefficient(norm.item(), max_norm))
        return norm

    def order(self, norm_type: Any) -> float:
        """Return the order of the norm as a number."""
        return float(norm_type)

    def select(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Return the parameters that have a gradient, and those whose peers may have one to reduce."""
        return [parameter for parameter in parameters if parameter.requires_grad or parameter.grad is not None]

    def norm(self, parameters: list[Tensor]) -> Tensor:
        """Return the norm over all ranks and stages."""
        buckets: dict[tuple[ProcessGroup, ...], list[Tensor]] = {}
        for parameter in filter(self.counts, parameters):
            powers = buckets.setdefault(self.shard_groups(parameter), [])
            if parameter.grad is not None and (values := self.values(parameter.grad)).numel():
                powers.append(self.power(values))
        stage = self.combine([self.reduce(self.combine(part), groups) for groups, part in buckets.items()])
        return self.root(self.across_stages(stage))

    def counts(self, parameter: Tensor) -> bool:
        """Return whether this stage counts the parameter. A tied weight is counted by the first that holds it."""
        tied, pp_mesh = self.context.facts[parameter].tied, self.context.pp_mesh
        return not tied or pp_mesh is None or pp_mesh.get_local_rank() == tied[0]

    def shard_groups(self, parameter: Tensor) -> tuple[ProcessGroup, ...]:
        """Return the groups whose ranks hold different elements of the gradient."""
        return shard_groups(parameter, self.context)

    def values(self, grad: Tensor) -> Tensor:
        """Return this rank's elements. The parts of a Partial gradient must be added before any norm is taken."""
        if isinstance(grad, DTensor) and any(p.is_partial() for p in grad.placements):
            grad = grad.redistribute(placements=[Replicate() if p.is_partial() else p for p in grad.placements])
        return local(grad)

    def power(self, values: Tensor) -> Tensor:
        """Return the sum of the absolute values to the power p, or their maximum for the inf norm."""
        sizes = values.to(torch.complex128 if values.is_complex() else torch.float64).abs()
        return sizes.max() if math.isinf(self.p) else sizes.pow(self.p).sum()

    def combine(self, powers: list[Tensor]) -> Tensor:
        """Return the sum of the powers, or their maximum for the inf norm. It is zero if there are none."""
        if not powers:
            return torch.zeros((), dtype=torch.float64, device=self.context.device)
        stacked = torch.stack([power.to(self.context.device) for power in powers])
        return stacked.max() if math.isinf(self.p) else stacked.sum()

    def reduce(self, power: Tensor, groups: Iterable[ProcessGroup]) -> Tensor:
        """Combine the power over the ranks of each group in turn."""
        for group in groups:
            if math.isinf(self.p):
                # A backend's MAX may drop NaN, so NaN travels as a flag.
                pair = torch.stack([power.nan_to_num(0.0, math.inf), power.isnan().to(power.dtype)])
                dist.all_reduce(pair, dist.ReduceOp.MAX, group)
                power = torch.where(pair[1] > 0, math.nan, pair[0])
            else:
                dist.all_reduce(power, dist.ReduceOp.SUM, group)
        return power

    def across_stages(self, power: Tensor) -> Tensor:
        """Combine the power over the pipeline stages."""
        pp_mesh = self.context.pp_mesh
        return power if pp_mesh is None else self.reduce(power, [pp_mesh.get_group()])

    def root(self, power: Tensor) -> Tensor:
        """Return the norm that the total power gives."""
        return power if math.isinf(self.p) else power ** (1 / self.p)

    def coefficient(self, norm: float, max_norm: float) -> float:
        """Return the factor by which every gradient is multiplied."""
        return min(max_norm / (norm + self.eps), 1.0)

    def scale(self, parameters: list[Tensor], coefficient: float) -> None:
        """Multiply this rank's gradients by the coefficient, in place."""
        for parameter in parameters:
            if parameter.grad is not None:
                local(parameter.grad).mul_(coefficient)
