"""Reads the parameters that a user hands to an audit. `parameters` finds those of a job that hands over nothing."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from clipcheck.api import Facts
from clipcheck.capture.chunks import Elements
from clipcheck.capture.frameworks.fsdp1 import Flattened, find_flattened, find_units
from clipcheck.capture.names import modules_in, named_tensors, unwrapped_name
from clipcheck.capture.tensors import axis_names, dtype_name, is_dense, own_rank, part_of, placement_of
from clipcheck.core.errors import InputError
from clipcheck.core.floats import FORMATS
from clipcheck.core.geometry import shard
from clipcheck.core.param_layout import Placement, RankLayout
from clipcheck.torch_private import local


class LocalParam:
    """One parameter on this rank, as it was when the audit began. FSDP1's flat `parameter` holds several."""

    def __init__(self, tensor_name: str, parameter: Tensor, facts: Facts, flattened: Flattened | None = None) -> None:
        self.tensor_name, self.parameter, self.facts, self.flattened = tensor_name, parameter, facts, flattened
        self.grad = grad = parameter.grad
        if grad is not None:
            _check_gradient(tensor_name, parameter, grad)
        placed = self.within(parameter if grad is None else grad)
        self.shape = tuple(placed.shape) if flattened is None else flattened.shape
        self.dtype, self.device = dtype_name(placed), local(placed).device
        self.mesh: DeviceMesh | None = placed.device_mesh if isinstance(placed, DTensor) else facts.split_over
        self.placements = placed.placements if isinstance(placed, DTensor) else None
        self.placement = placement_of(placed)
        if self.placement.plain and self.mesh is not None:
            self.placement = Placement(axis_names(self.mesh), (shard(0),) * self.mesh.ndim)
        self.is_on_mesh = self.mesh is None or self.mesh.get_coordinate() is not None
        self.is_live = grad is not None and self.is_on_mesh
        """Whether this rank has a part of a gradient, though perhaps an empty one."""
        self.part = self.part_of(placed)

    @property
    def meshes(self) -> list[DeviceMesh]:
        """The meshes that it is known to lie on."""
        return [mesh for mesh in (self.mesh, self.flattened.outer_mesh if self.flattened else None) if mesh is not None]

    def within(self, tensor: Tensor) -> Tensor:
        """Return this parameter's elements of a tensor that is laid out as `parameter` is."""
        if self.flattened is None or self.flattened.offset is None:
            return tensor
        return tensor.narrow(0, self.flattened.offset, len(self.flattened.span))

    def part_of(self, tensor: Tensor) -> RankLayout:
        """Return this rank's part of the parameter or of its gradient."""
        if self.mesh is None or (self.is_on_mesh and not self.placement.is_plain_shard):
            return part_of(tensor)
        return RankLayout(tuple(local(tensor).shape), None, tuple(self.mesh.get_coordinate() or ()), (own_rank(),))

    def elements(self, grad: Tensor, part: RankLayout, loss_scale: float) -> Elements:
        """Return a way to read this rank's part of a gradient, divided by a loss scale as a GradScaler does."""
        terms, scale = len(part.team), float(np.float32(1 / loss_scale))
        if terms == 1 or not isinstance(grad, DTensor):
            return Elements(local(grad).detach(), self.device, scale)
        add = functools.partial(_add_terms, grad.device_mesh, grad.placements)
        return Elements(local(grad).detach(), self.device, scale, terms, add)


def _check_gradient(name: str, parameter: Tensor, grad: Tensor) -> None:
    if dtype_name(grad) not in FORMATS or not is_dense(grad) or not is_dense(parameter):
        raise InputError(
            f"the gradient of {name} is {grad.dtype}, {grad.layout}, on {grad.device}. Only dense real floats work."
        )
    if grad.shape != parameter.shape:
        raise InputError(
            f"{name} and its gradient differ in shape, as they do under FSDP's no_sync(). "
            "Audit after the backward() that synchronises."
        )


def _add_terms(mesh: DeviceMesh, placements: Sequence[dtensor.Placement], values: Tensor) -> Tensor:
    partial = tuple(place if place.is_partial() else dtensor.Replicate() for place in placements)
    terms = DTensor.from_local(values.to(torch.float64, copy=True).contiguous(), mesh, partial)
    return terms.full_tensor().to(values.device)


class ModelContents(NamedTuple):
    """What this rank's model holds."""

    params: list[LocalParam]
    """Those that are judged: all but the ones that have neither a gradient nor plain memory."""
    facts: dict[Tensor, Facts]
    """For every tensor that the clip is given, in order."""
    names: list[str]
    """All the names that `facts=` may use."""
    modules: list[nn.Module]
    fsdp1_units: Sequence[nn.Module]
    model_parts: Sequence[nn.Module]
    """The modules that the user passed, if they hold all the parameters."""


def _model_parts(model: Any) -> tuple[nn.Module, ...]:
    items = (model,) if isinstance(model, nn.Module) else tuple(model)
    return items if all(isinstance(item, nn.Module) for item in items) else ()


def find_params(model: Any, facts: Mapping[Any, Facts]) -> ModelContents:
    """Return this rank's parameters. A name in `facts` may be another stage's, so the caller checks the names."""
    if isinstance(model, Iterator):
        model = list(model)
    named, modules = named_tensors(model, "model"), modules_in(model)
    if not isinstance(facts, Mapping) or not all(isinstance(given, Facts) for given in facts.values()):
        raise InputError("facts should map parameters, or their names, to clipcheck.Facts.")
    by_name = {unwrapped_name(key): given for key, given in facts.items() if isinstance(key, str)}
    by_id = {id(key): given for key, given in facts.items() if not isinstance(key, str)}
    if by_id.keys() - map(id, named.values()):
        raise InputError("facts has a key that is not one of the model's parameters. Take keys from the wrapped model.")
    units = find_units(modules, named.values())
    flattened_in = find_flattened(units)
    contents = ModelContents([], {}, list(named), [*modules, *units], units, _model_parts(model))
    for name, parameter in named.items():
        given = by_id.get(id(parameter)) or by_name.get(name) or Facts()
        if not isinstance(given.split_over, DeviceMesh | None):
            raise InputError(f"split_over of {name} is a {type(given.split_over).__name__}. Give a DeviceMesh.")
        inside = flattened_in.get(id(parameter), [])
        split_over = inside[0].split_over if inside and given.split_over is None else given.split_over
        contents.facts[parameter] = known = replace(given, name=given.name or name, split_over=split_over)
        if not inside and (parameter.grad is not None or is_dense(parameter)):
            contents.params.append(LocalParam(name, parameter, known))
        for flattened in inside:
            if flattened.offset is not None:
                inner = flattened.name_within(name)
                contents.names.append(inner)
                known = replace(known, name=by_name.get(inner, Facts()).name or inner)
            contents.params.append(LocalParam(name, parameter, known, flattened))
    return contents
