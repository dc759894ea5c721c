"""Works out how to pass clipcheck's arguments to a clip, by the rule of `core/arguments.py`.

An argument that no name asks for goes by position. Whatever is left in doubt is refused.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from clipcheck.core.arguments import (
    LARGEST_EPS,
    Argument,
    argument_of,
    may_stand_for,
    named_for,
    signature_of,
    single_parameters,
)
from clipcheck.core.errors import InputError

OPTIONAL_KEYWORDS = ("error_if_nonfinite", "foreach")
FUNCTION_ROLES = (Argument.PARAMETERS, Argument.MAX_NORM, Argument.NORM_TYPE)
CLIPPER_ROLES = (*FUNCTION_ROLES, Argument.CONTEXT)


@dataclass(frozen=True)
class Binding:
    """Says how to call one function."""

    roles: Sequence[Argument]
    """The arguments that it is given, in their usual order."""
    keywords: Mapping[Argument, str]
    """The last few roles go by these keywords, and those before them by position."""
    options: frozenset[str] = frozenset()
    """The signature also names these, of `pp_mesh` and the optional keywords."""
    eps: float | None = None
    """The default of the signature's epsilon, if it has one."""

    @classmethod
    def recorded(cls, roles: Sequence[Argument], names: Collection[str]) -> "Binding":
        """Return the binding whose `names` a results file holds. The first release listed unused ones too."""
        named = {argument_of(name): name for name in names}
        keywords = {role: named[role] for i, role in enumerate(roles) if named.keys() >= set(roles[i:])}
        return cls(roles, keywords, frozenset(name for name in names if argument_of(name) is None))

    @property
    def names(self) -> tuple[str, ...]:
        """Return every name that is passed as a keyword."""
        return tuple(sorted([*self.keywords.values(), *self.options]))

    def arguments(self, *values: Any) -> tuple[tuple, dict[str, Any]]:
        """Return the positional and the keyword arguments, given a value for each role."""
        count = len(self.roles) - len(self.keywords)
        return values[:count], dict(zip(self.keywords.values(), values[count:], strict=True))


def bind(function: Callable[..., Any], roles: Sequence[Argument]) -> Binding:
    """Return how to pass the roles to a function, or raise `InputError` if its signature leaves that in doubt."""
    signature = signature_of(function)
    parameters = single_parameters(signature)
    offered = ("pp_mesh", *OPTIONAL_KEYWORDS) if roles == FUNCTION_ROLES else OPTIONAL_KEYWORDS
    names = frozenset(parameter.name for parameter in parameters if parameter.kind != Parameter.POSITIONAL_ONLY)
    try:
        binding = Binding(roles, _keywords(parameters, roles), names.intersection(offered), _eps(signature))
        positional, keywords = binding.arguments(*roles)
        signature.bind(*positional, **keywords, **dict.fromkeys(binding.options - set(OPTIONAL_KEYWORDS)))
        signature.bind(*positional, **keywords, **dict.fromkeys(binding.options))
    except TypeError as error:
        form = f"fn({', '.join(roles)})" if roles == FUNCTION_ROLES else f"clip(self, {', '.join(roles)})"
        raise InputError(
            f"its signature is {signature}, which does not fit ({error}). It must be callable as {form}: use those "
            "names and give any other parameter a default, or wrap it in a small function. If it knows only the L2 "
            "norm, let the wrapper ignore norm_type, and judge only that norm."
        ) from error
    return binding


def _keywords(parameters: Sequence[Parameter], roles: Sequence[Argument]) -> dict[Argument, str]:
    """Return the roles that go by keyword. Like `Signature.bind`, this raises TypeError where they do not fit."""
    slots = [parameter for parameter in parameters if parameter.kind != Parameter.KEYWORD_ONLY]
    named: dict[Argument, Parameter] = {}
    for role in roles:
        claims = named_for(role, parameters)
        if len(claims) > 1:
            raise TypeError(f"both {claims[0].name} and {claims[1].name} could be {role}")
        if claims:
            named[role] = claims[0]
    count = 0  # of the roles that go by position
    for role in roles:
        if count < len(slots) and named.get(role, slots[count]) is slots[count]:
            if role not in named:
                _check_position(slots[count], role, named.values(), parameters)
        elif role in named:
            break
        count += 1
    # A function gets max_norm and norm_type by keyword where it has those very names, as its wrappers may expect.
    while roles == FUNCTION_ROLES and count > 1 and _is_usual_keyword(named.get(roles[count - 1]), roles[count - 1]):
        count -= 1
    for role in roles[count:]:
        if role not in named:
            raise TypeError(f"no name says which parameter is {role}")
        if named[role].kind == Parameter.POSITIONAL_ONLY:
            raise TypeError(f"{named[role].name} is positional-only, and not in the place of {role}")
    return {role: named[role].name for role in roles[count:]}


def _is_usual_keyword(parameter: Parameter | None, role: Argument) -> bool:
    return parameter is not None and parameter.name == role and parameter.kind != Parameter.POSITIONAL_ONLY


def _check_position(
    slot: Parameter, role: Argument, taken: Collection[Parameter], parameters: Sequence[Parameter]
) -> None:
    if slot in taken or not may_stand_for(slot, role):
        raise TypeError(f"no parameter is named for {role}, and {slot.name}, in its place, is something else")
    if role is Argument.NORM_TYPE and slot.default is not Parameter.empty and not _defaults_to_two(slot):
        for later in parameters[parameters.index(slot) + 1 :]:
            if _defaults_to_two(later) and later not in taken:
                raise TypeError(f"both {slot.name} and {later.name} could be {role}")


def _defaults_to_two(parameter: Parameter) -> bool:
    return isinstance(parameter.default, int | float) and parameter.default == 2


def _eps(signature: inspect.Signature) -> float | None:
    """Return the default of the only epsilon, if it is small enough to be taken as the function's policy."""
    defaults = [eps.default for name, eps in signature.parameters.items() if argument_of(name) is Argument.EPS]
    if len(defaults) == 1 and isinstance(defaults[0], int | float) and 0 <= defaults[0] <= LARGEST_EPS:
        return float(defaults[0])
    return None
