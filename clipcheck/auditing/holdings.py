"""This rank's parameters: finding them, reading their gradients a little at a time, and putting all back."""

import math
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from clipcheck.api import Facts
from clipcheck.core.errors import InputError, suggest
from clipcheck.core.floats import NAMES
from clipcheck.fixtures.observing import local, sum_parts, to_numpy

CHUNK = 1 << 16
_WRAPPERS = re.compile(r"^(module\.)+|(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_FORMS = "Pass a module, a list of modules, or model.named_parameters()."


def plain_name(name: str) -> str:
    """Without what DDP, FSDP, torch.compile and checkpointing add."""
    return _WRAPPERS.sub("", _WRAPPERS.sub("", name))


def named_tensors(model: Any, what: str, aliases: bool = False) -> list[tuple[str, Tensor]]:
    """A tensor that has several names comes once, unless `aliases` is set."""
    if isinstance(model, nn.Module | Mapping):
        model = [model] if isinstance(model, nn.Module) else model.items()
    if isinstance(model, str | Tensor) or not isinstance(model, Iterable):
        raise InputError(f"{what} is a {type(model).__name__}. {_FORMS}")
    found: list[tuple[str, Tensor]] = []
    for number, item in enumerate(model):
        if isinstance(item, nn.Module):
            found += item.named_parameters(remove_duplicate=not aliases)
        elif isinstance(item, Tensor):
            found.append((f"parameter {number}", item))
        elif isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], Tensor):
            found.append((str(item[0]), item[1]))
        else:
            raise InputError(f"{what} holds a {type(item).__name__}. {_FORMS}")
    named: dict[str, Tensor] = {}
    seen: set[int] = set()
    for name, tensor in found:
        if aliases or id(tensor) not in seen:
            seen.add(id(tensor))
            name, number = plain_name(name), 1
            while (unique := name if number == 1 else f"{name} (part {number})") in named:
                number += 1
            named[unique] = tensor
    return list(named.items())


def chunks(*tensors: Tensor | None) -> Iterator[tuple[Any, ...]]:
    """The position of each stretch, then the same stretch of each tensor in float64."""
    flat = [None if tensor is None else tensor.detach().reshape(-1) for tensor in tensors]
    for start in range(0, 0 if flat[0] is None else flat[0].numel(), CHUNK):
        yield start, *(None if each is None else to_numpy(each[start : start + CHUNK]) for each in flat)


class _Kept:
    """A tensor's object, memory and bits. The bits are kept on the CPU."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._inner = local(tensor)
        self._spec = tensor._spec if isinstance(tensor, DTensor) else None
        self.memory = self._inner.data
        self.bits = self.memory.to("cpu", copy=True)

    def is_intact(self) -> bool:
        now = local(self.tensor).detach()
        if (now.shape, now.dtype) != (self.bits.shape, self.bits.dtype):
            return False
        return torch.equal(*(each.cpu().contiguous().reshape(-1).view(torch.uint8) for each in (now, self.bits)))

    def reattach(self) -> None:
        """Undo an assignment to `.data`, or an in-place change of placements."""
        if isinstance(self.tensor, DTensor) and self._spec is not None:
            self.tensor._local_tensor, self.tensor._spec = self._inner, self._spec
        if self._inner.data_ptr() != self.memory.data_ptr() or self._inner.shape != self.memory.shape:
            self._inner.data = self.memory

    def restore(self) -> None:
        self.reattach()
        if not self.is_intact():
            self.memory.copy_(self.bits)


class Holding:
    """One parameter on this rank."""

    def __init__(self, name: str, parameter: Tensor, facts: Facts) -> None:
        self.name, self.parameter, self.facts = name, parameter, facts
        grad = parameter.grad
        self.tensor = parameter if grad is None else grad
        """What carries the placements."""
        self.dtype = NAMES.get(str(self.tensor.dtype).removeprefix("torch."), "")
        if grad is not None and (not self.dtype or grad.layout != torch.strided):
            raise InputError(f"the gradient of {name} is {grad.dtype}, {grad.layout}. Only dense real floats work.")
        self.mesh: DeviceMesh | None = self.tensor.device_mesh if isinstance(self.tensor, DTensor) else facts.split_over
        self.placements = self.tensor.placements if isinstance(self.tensor, DTensor) else ()
        self.parts = math.prod(self.mesh.size(i) for i, p in enumerate(self.placements) if self.mesh and p.is_partial())
        self.weight = _Kept(parameter)
        self.grad = None if grad is None else _Kept(grad)

    @property
    def is_live(self) -> bool:
        """Whether this rank has a part of a gradient, though perhaps an empty one."""
        return self.grad is not None and (self.mesh is None or self.mesh.get_coordinate() is not None)

    def load(self, scale: float) -> None:
        """Give the parameter its own gradient again, times `scale`."""
        self.weight.restore()
        if self.grad is not None:
            self.grad.reattach()
            if scale:
                self.grad.memory.copy_(self.grad.bits if scale == 1 else self.grad.bits * scale)
            else:
                self.grad.memory.zero_()
        self.parameter.grad = self.grad.tensor if self.grad else None

    def given(self, scale: float, sizes: bool = False) -> Tensor:
        """The elements that `load(scale)` gives this rank, or their sizes, with Partial parts added."""
        assert self.grad is not None
        values = self.grad.bits if scale == 1 else self.grad.bits * scale
        values = values.abs() if sizes else values
        if self.parts == 1:
            return values
        assert isinstance(self.tensor, DTensor)
        return sum_parts(self.tensor, values.to(self.grad.memory.device))

    def found(self) -> Tensor | str:
        """The same elements as they are now, or words for what became of the gradient."""
        grad = self.parameter.grad
        if grad is None or self.grad is None:
            return "" if grad is self.grad else "became None" if grad is None else "was None, and no longer is"
        values, dtype = local(grad), grad.dtype
        if isinstance(grad, DTensor) and self.placements:
            settled = tuple(Replicate() if p.is_partial() else p for p in self.placements)
            if grad.placements == self.placements and self.parts > 1:
                values = sum_parts(grad, values)
            elif grad.placements not in (settled, self.placements):
                values = local(grad.redistribute(placements=settled))
        if values.shape != self.grad.bits.shape or dtype != self.grad.bits.dtype:
            return f"became {dtype} of local shape {tuple(values.shape)}"
        return values


def take_holdings(model: Any, facts: Mapping[Any, Facts]) -> list[Holding]:
    """A name in `facts` that this rank lacks may be another stage's, so the caller checks those."""
    named = named_tensors(model, "model")
    if not isinstance(facts, Mapping) or not all(isinstance(each, Facts) for each in facts.values()):
        raise InputError("facts should map parameters, or their names, to clipcheck.Facts.")
    by_key = {plain_name(key) if isinstance(key, str) else id(key): each for key, each in facts.items()}
    if {key for key in by_key if isinstance(key, int)} - {id(parameter) for _, parameter in named}:
        raise InputError("facts has a key that is not one of the model's parameters. Take keys from the wrapped model.")
    holdings = []
    for name, parameter in named:
        own = by_key.get(id(parameter)) or by_key.get(name) or Facts()
        holdings.append(Holding(name, parameter, replace(own, name=own.name or name)))
    return holdings


def check_fact_names(facts: Mapping[Any, Facts], names: Iterable[str]) -> str:
    names = set(names)
    stray = [key for key in facts if isinstance(key, str) and plain_name(key) not in names]
    return f"facts names {stray[0]!r}, which no rank has.{suggest(stray[0], names) or ' Check it.'}" if stray else ""


@contextmanager
def put_back(holdings: Sequence[Holding]) -> Iterator[None]:
    """Whatever happens inside, gradients, weights and random state end as they began."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for holding in holdings:
            holding.load(1)
        random.setstate(python)
        np.random.set_state(numpy)
