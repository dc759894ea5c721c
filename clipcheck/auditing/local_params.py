"""This rank's parameters: what it holds of each, and loading their gradients for a call of the clip."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from clipcheck.api import Facts
from clipcheck.auditing.chunks import Elements, Workspace
from clipcheck.auditing.names import named_tensors, unwrapped_name
from clipcheck.auditing.saved import SavedTensor, save
from clipcheck.capture.tensors import axis_names, dtype_name, own_rank, part_of, placement_of
from clipcheck.core.errors import InputError
from clipcheck.core.floats import FORMATS
from clipcheck.core.geometry import shard
from clipcheck.core.param_layout import Part, Placement
from clipcheck.torch_private import local


class LocalParam:
    """One parameter on this rank, as it was when the audit began."""

    def __init__(self, name: str, parameter: Tensor, facts: Facts) -> None:
        self.name, self.parameter, self.facts = name, parameter, facts
        self.grad = grad = parameter.grad
        if grad is not None and (dtype_name(grad) not in FORMATS or grad.layout != torch.strided):
            raise InputError(f"the gradient of {name} is {grad.dtype}, {grad.layout}. Only dense real floats work.")
        placed = parameter if grad is None else grad
        self.shape, self.dtype, self.device = tuple(placed.shape), dtype_name(placed), local(placed).device
        self.mesh: DeviceMesh | None = placed.device_mesh if isinstance(placed, DTensor) else facts.split_over
        self.placements = placed.placements if isinstance(placed, DTensor) else None
        self.placement = placement_of(placed)
        if self.placement.plain and self.mesh is not None:
            self.placement = Placement(axis_names(self.mesh), (shard(0),) * self.mesh.ndim)
        self.is_on_mesh = self.mesh is None or self.mesh.get_coordinate() is not None
        self.is_live = grad is not None and self.is_on_mesh
        """Whether this rank has a part of a gradient, though perhaps an empty one."""
        self.part = self.part_of(placed)

    def part_of(self, tensor: Tensor) -> Part:
        """Return this rank's part of the parameter or of its gradient."""
        if self.mesh is None or (self.is_on_mesh and not self.placement.is_plain_shard):
            return part_of(tensor)
        return Part(tuple(local(tensor).shape), None, tuple(self.mesh.get_coordinate() or ()), (own_rank(),))

    def elements(self, grad: Tensor) -> Elements:
        """Return a way to read this rank's elements of a gradient."""
        terms = len(self.part_of(grad).team)
        if terms == 1 or not isinstance(grad, DTensor):
            return Elements(local(grad).detach(), self.device)
        add = functools.partial(_add_terms, grad.device_mesh, grad.placements)
        return Elements(local(grad).detach(), self.device, terms=terms, add_terms=add)


def _add_terms(mesh: DeviceMesh, placements: Sequence[dtensor.Placement], values: Tensor) -> Tensor:
    partial = tuple(each if each.is_partial() else dtensor.Replicate() for each in placements)
    terms = DTensor.from_local(values.to(torch.float64, copy=True).contiguous(), mesh, partial)
    return terms.full_tensor().to(values.device)


def find_params(model: Any, facts: Mapping[Any, Facts]) -> list[LocalParam]:
    """Return this rank's parameters. A name in `facts` may be another stage's, so the caller checks the names."""
    named = named_tensors(model, "model")
    if not isinstance(facts, Mapping) or not all(isinstance(each, Facts) for each in facts.values()):
        raise InputError("facts should map parameters, or their names, to clipcheck.Facts.")
    by_name = {unwrapped_name(key): each for key, each in facts.items() if isinstance(key, str)}
    by_id = {id(key): each for key, each in facts.items() if not isinstance(key, str)}
    if by_id.keys() - map(id, named.values()):
        raise InputError("facts has a key that is not one of the model's parameters. Take keys from the wrapped model.")
    params = []
    for name, parameter in named.items():
        own = by_id.get(id(parameter)) or by_name.get(name) or Facts()
        params.append(LocalParam(name, parameter, replace(own, name=own.name or name)))
    return params


class LocalModel:
    """This rank's parameters, by their names in the whole model, with copies of their weights and gradients."""

    def __init__(self, params: Mapping[str, LocalParam]) -> None:
        self.params = params
        grads = {name: param.grad for name, param in params.items() if param.grad is not None}
        saved = save([*(param.parameter for param in params.values()), *grads.values()])
        self._weights: dict[str, SavedTensor] = dict(zip(params, saved, strict=False))
        self._grads: dict[str, SavedTensor] = dict(zip(grads, saved[len(params) :], strict=True))
        self._given = {name: params[name].elements(grad) for name, grad in grads.items()}
        self._workspaces: dict[torch.device, Workspace] = {}
        self._loaded: float | None = 1.0
        """The scale of the gradients that are in place, or None if anything may have been written."""
        self._weights_are_intact = True

    def workspace(self, device: torch.device) -> Workspace:
        """Return the buffers for a device."""
        return self._workspaces.setdefault(device, Workspace(device))

    def hand_over(self) -> list[Tensor]:
        """Return the parameters for a call of the clip, which may write anything."""
        self._loaded, self._weights_are_intact = None, False
        return [param.parameter for param in self.params.values()]

    def restore_weights(self) -> list[str]:
        """Put back every weight, and return this rank's names for those that no longer had their bits."""
        changed = []
        for name, weight in self._weights.items():
            is_intact = weight.is_intact(self.workspace(weight.memory.device))
            if not is_intact:
                changed.append(self.params[name].name)
            if weight.reattach() or not is_intact:
                weight.write_back()
        self._weights_are_intact = True
        return changed

    def load(self, scale: float = 1.0) -> None:
        """Put back every weight, and every gradient times `scale`."""
        if self._loaded == scale:
            return
        self._loaded = None
        if not self._weights_are_intact:
            self.restore_weights()
        for grad in self._grads.values():
            grad.reattach()
            if scale == 0:
                grad.memory.zero_()
            else:
                grad.write_back()
                if scale != 1:
                    grad.memory.mul_(scale)
        for param in self.params.values():
            param.parameter.grad = param.grad
        self._loaded = scale

    def close(self) -> None:
        """Put everything back, and free the copies and buffers now: a traceback or a cycle may keep this object."""
        self.load()
        for held in (self._weights, self._grads, self._workspaces):
            held.clear()

    def set_element(self, name: str, position: int, value: float) -> None:
        """Write one element of a gradient that is loaded."""
        self._loaded = None
        memory = self._grads[name].memory
        memory[tuple(map(int, np.unravel_index(position, memory.shape)))] = value

    def loaded(self, name: str) -> Elements:
        """Return the elements of a gradient that `load` has put in place."""
        return self._given[name]

    def given(self, name: str, scale: float) -> Elements:
        """Return the elements that `load(scale)` gives a gradient, whatever has become of it since."""
        return replace(self._given[name], tensor=self._grads[name].copy, scale=scale)
