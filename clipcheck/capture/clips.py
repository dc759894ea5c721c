"""Reads what a job's call asks of a clip, by the rule of `core/arguments.py`.

A wrong guess here would accuse right code. So an argument that no name asks for is taken only if the call has no
other value of its kind, and the norm type never is: the judge finds that from the norm.
"""

import math
import numbers
import pkgutil
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any, NamedTuple

from torch import Tensor, nn

from clipcheck.core.arguments import (
    Argument,
    argument_of,
    may_stand_for,
    named_for,
    signature_of,
    single_parameters,
    suits,
)
from clipcheck.core.errors import InputError
from clipcheck.core.norms import parse_norm

_OTHER_NUMBERS = (Argument.NORM_TYPE, Argument.TOTAL_NORM, Argument.EPS)


class ClipRequest(NamedTuple):
    """What a call asks of a clip. What is None could not be read."""

    parameters: list[Tensor] | None = None
    """None stands for all that the optimizers hold."""
    max_norm: Any = None
    norm_type: Any = None
    given_norm: Any = None
    loss_scale: float = 1.0
    """An engine's own scale, which both the gradients and the given norm carry."""


class WatchedCall:
    """The arguments of one call. An iterator of parameters is read, and replaced by one that yields the same."""

    def __init__(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.values: dict[str, Any] = {}
        """By the name of each parameter. There are none if the call does not fit the signature."""
        self._parameters: list[Parameter] = []
        try:
            bound = signature_of(function).bind(*args, **kwargs)
        except TypeError:  # the function itself will say so
            return
        bound.apply_defaults()
        self.values = bound.arguments
        self._parameters = [given for given in single_parameters(bound.signature) if given.name not in ("self", "cls")]
        for name, value in self.values.items():
            if isinstance(value, Iterator) and argument_of(name) in (Argument.PARAMETERS, Argument.MODEL):
                self.values[name] = list(value)
                self._substitute(value, (item for item in self.values[name]))

    def _substitute(self, old: Any, new: Any) -> None:
        self.args = tuple(new if value is old else value for value in self.args)
        self.kwargs = {name: new if value is old else value for name, value in self.kwargs.items()}

    def request(self) -> ClipRequest:
        """Return what the call asks, as far as its signature and its values show."""
        given_norm = self.values.get(self._name(Argument.TOTAL_NORM))
        return ClipRequest(self._clipped(), self._max_norm(), self._norm_type(), given_norm)

    def _name(self, argument: Argument) -> str:
        """Return the name that asks for an argument, or "" unless there is just one."""
        claims = named_for(argument, self._parameters)
        return claims[0].name if len(claims) == 1 else ""

    def _clipped(self) -> list[Tensor] | None:
        name = self._name(Argument.PARAMETERS)
        if "param" in name:  # these may be master weights, which are plain tensors
            return _tensors(self.values[name], Tensor)
        held = {given.name: _tensors(self.values[given.name], nn.Parameter) for given in self._parameters}
        for claim in (name, self._name(Argument.MODEL)):
            if held.get(claim) is not None:
                return held[claim]
        holders = [name for name, tensors in held.items() if tensors]
        return held[holders[0]] if holders and holders == [self._parameters[0].name] else None

    def _max_norm(self) -> Any:
        if name := self._name(Argument.MAX_NORM):
            return math.inf if self.values[name] is None else self.values[name]
        unexplained = []
        for parameter in self._parameters:
            value = self.values[parameter.name]
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if is_number and argument_of(parameter.name) not in _OTHER_NUMBERS:
                unexplained.append((parameter, value))
        if len(unexplained) != 1:
            return None
        parameter, value = unexplained[0]
        return value if may_stand_for(parameter, Argument.MAX_NORM) and suits(value, Argument.MAX_NORM) else None

    def _norm_type(self) -> Any:
        value = self.values.get(self._name(Argument.NORM_TYPE))
        try:
            return parse_norm(value, math.inf) if isinstance(value, str) else value
        except InputError:
            return None


def _tensors(value: Any, kind: type[Tensor]) -> list[Tensor] | None:
    """Return the tensors in modules, tensors or named tensors, or None if the value holds anything else."""
    tensors: list[Tensor] = []
    for item in value if isinstance(value, list | tuple | set) else [value]:
        if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str):
            item = item[1]
        if isinstance(item, nn.Module):
            tensors += item.parameters()
        elif isinstance(item, kind):
            tensors.append(item)
        else:
            return None
    return tensors


def read_as_l2(call: WatchedCall) -> ClipRequest:
    """Read the call of a clip that knows only the L2 norm."""
    return call.request()._replace(norm_type=2)


class Clip(NamedTuple):
    """Where a clip is defined, and how its calls are read."""

    module: str
    name: str
    read: Callable[[WatchedCall], ClipRequest] = WatchedCall.request

    @property
    def target(self) -> str:
        """Its name in the form that `--clip` takes."""
        return f"{self.module}:{self.name}"

    def load(self) -> Callable[..., Any]:
        """Import the framework, and return the function. This is for adapters: the recorder imports nothing."""
        return pkgutil.resolve_name(self.target)
