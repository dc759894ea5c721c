"""Works out which parameter of a signature gets each of clipcheck's arguments.

A name that says what a parameter is for decides. Otherwise an argument goes by position, unless the name or the
default of the parameter in that position says that it is for something else. Whatever is left in doubt is refused.
"""

import enum
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from clipcheck.core.errors import InputError
from clipcheck.core.norms import parse_norm

OPTIONAL_KEYWORDS = ("error_if_nonfinite", "foreach")
LARGEST_EPS = 1e-4
"""A larger default for `eps` is no guard against dividing by zero, so it is not taken as the function's policy."""


class Role(enum.StrEnum):
    """The arguments of a clip, in their usual order. Each value is the usual name."""

    PARAMETERS = "parameters"
    MAX_NORM = "max_norm"
    NORM_TYPE = "norm_type"
    CONTEXT = "context"


FUNCTION_ROLES = (Role.PARAMETERS, Role.MAX_NORM, Role.NORM_TYPE)
CLIPPER_ROLES = tuple(Role)

_NAMES = {
    Role.PARAMETERS: r"(model_)?param(eter)?s|param(eter)?_list|weights|tensors",
    Role.MAX_NORM: r"(\w+_)?max(imum)?_?(\w+_)?(norm|value|val|grad|gradient)|thresh(old)?|limit"
    r"|(grad(ient)?_)?clip(ping)?(_grad(ient)?)?(_norm)?(_(value|val|threshold))?|norm_(max|limit|threshold)",
    Role.NORM_TYPE: r"p|lp|ord|order|p_?(norm|ord|order)|(\w+_)?norm_?(type|kind|ord|order|p)",
    Role.CONTEXT: r"context|ctx",
}
_EPSILON = re.compile(r"(\w+_)?eps(ilon)?")
_OTHER_THINGS = re.compile(
    r"(\w+_)?(groups?|pg|mesh|mpu|rank|world|device|dtype|stream|async|model|module|optimizer|scaler|loss|config|cfg"
    r"|step|tol|tolerance|tiny|verbose|debug|log|logger|foreach|nonfinite)(_\w+)?|(grad|inv)_scale"
)
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def role_of(name: str) -> Role | None:
    """Return the argument that a parameter's name asks for, if it asks for one."""
    return next((role for role, pattern in _NAMES.items() if re.fullmatch(pattern, name.lower().strip("_"))), None)


@dataclass(frozen=True)
class Binding:
    """Says how to call one function."""

    roles: Sequence[Role]
    keywords: Mapping[Role, str]
    """The last few roles go by these keywords, and those before them by position."""
    options: frozenset[str] = frozenset()
    """The signature also names these, of `pp_mesh` and the optional keywords."""
    eps: float | None = None
    """The default of the signature's epsilon, if it has one."""

    @classmethod
    def recorded(cls, roles: Sequence[Role], names: Collection[str]) -> "Binding":
        """Return the binding whose `names` a results file holds. The first release listed unused ones too."""
        named = {role_of(name): name for name in names}
        keywords = {role: named[role] for i, role in enumerate(roles) if named.keys() >= set(roles[i:])}
        return cls(roles, keywords, frozenset(name for name in names if role_of(name) is None))

    @property
    def names(self) -> tuple[str, ...]:
        """Return every name that is passed as a keyword."""
        return tuple(sorted([*self.keywords.values(), *self.options]))

    def arguments(self, *values: Any) -> tuple[tuple, dict[str, Any]]:
        """Return the positional and the keyword arguments, given a value for each role."""
        count = len(self.roles) - len(self.keywords)
        return values[:count], dict(zip(self.keywords.values(), values[count:], strict=True))


def bind(function: Callable[..., Any], roles: Sequence[Role]) -> Binding:
    """Return how to pass the roles to a function, or raise `InputError` if its signature leaves that in doubt."""
    signature = _signature(function)
    offered = ("pp_mesh", *OPTIONAL_KEYWORDS) if roles == FUNCTION_ROLES else OPTIONAL_KEYWORDS
    names = {each.name for each in signature.parameters.values() if each.kind in _BY_KEYWORD}
    try:
        binding = Binding(roles, _keywords(signature, roles), frozenset(names.intersection(offered)), _eps(signature))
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


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """A wrapper that spells out its own parameters is called by those, whatever it wraps."""
    if inspect.isfunction(function) and not function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        return inspect.signature(function, follow_wrapped=False)
    return inspect.signature(function)


def _keywords(signature: inspect.Signature, roles: Sequence[Role]) -> dict[Role, str]:
    """Return the roles that go by keyword. Like `Signature.bind`, this raises TypeError where they do not fit."""
    parameters = [each for each in signature.parameters.values() if each.kind in (*_BY_POSITION, *_BY_KEYWORD)]
    slots = [each for each in parameters if each.kind in _BY_POSITION]
    named = _by_name(parameters, roles)
    count = 0  # of the roles that go by position
    for role in roles:
        if count < len(slots) and named.get(role, slots[count]) is slots[count]:
            if role not in named:
                _check_position(slots[count], role, named, parameters)
        elif role in named:
            break
        count += 1
    # A function gets max_norm and norm_type by keyword where it has those very names, as its wrappers may expect.
    while roles == FUNCTION_ROLES and count > 1 and _is_usual_keyword(named.get(roles[count - 1]), roles[count - 1]):
        count -= 1
    for role in roles[count:]:
        if role not in named:
            raise TypeError(f"no name says which parameter is {role}")
        if named[role].kind not in _BY_KEYWORD:
            raise TypeError(f"{named[role].name} is positional-only, and not in the place of {role}")
    return {role: named[role].name for role in roles[count:]}


def _is_usual_keyword(parameter: Parameter | None, role: Role) -> bool:
    return parameter is not None and parameter.name == role and parameter.kind in _BY_KEYWORD


def _by_name(parameters: Sequence[Parameter], roles: Sequence[Role]) -> dict[Role, Parameter]:
    """Of several names for one role, the usual one wins, or else the only one that needs a value."""
    named: dict[Role, Parameter] = {}
    for role in roles:
        found = [each for each in parameters if role_of(each.name) is role and _default_suits(each, role)]
        if role is Role.NORM_TYPE and Role.PARAMETERS not in named:  # a first `p` is then short for the parameters
            found = [each for each in found if each.name != "p" or each is not parameters[0]]
        usual = [each for each in parameters if each.name == role]
        found = usual or [each for each in found if each.default is Parameter.empty] or found
        if len(found) > 1:
            raise TypeError(f"both {found[0].name} and {found[1].name} could be {role}")
        if found:
            named[role] = found[0]
    return named


def _check_position(
    slot: Parameter, role: Role, named: Mapping[Role, Parameter], parameters: Sequence[Parameter]
) -> None:
    name = slot.name.lower()
    is_other = slot in named.values() or _EPSILON.fullmatch(name) or not _default_suits(slot, role)
    if role in (Role.MAX_NORM, Role.NORM_TYPE):
        is_other = is_other or _OTHER_THINGS.fullmatch(name) or role_of(name) not in (None, role)
    if is_other:
        raise TypeError(f"no parameter is named for {role}, and {slot.name}, in its place, is something else")
    if role is Role.NORM_TYPE and slot.default is not Parameter.empty and not _defaults_to_two(slot):
        for later in parameters[parameters.index(slot) + 1 :]:
            if _defaults_to_two(later) and later not in named.values():
                raise TypeError(f"both {slot.name} and {later.name} could be {role}")


def _defaults_to_two(parameter: Parameter) -> bool:
    return isinstance(parameter.default, int | float) and parameter.default == 2


def _default_suits(parameter: Parameter, role: Role) -> bool:
    """Return false if the default is a flag, a number or a word that could not be a value of the role."""
    default = parameter.default
    if not isinstance(default, int | float | str):
        return True
    if isinstance(default, bool):
        return False
    if role is Role.NORM_TYPE:
        try:
            parse_norm(str(default))
        except InputError:
            return default == "fro"
        return True
    return role is Role.MAX_NORM and not isinstance(default, str) and not 0 < default <= LARGEST_EPS


def _eps(signature: inspect.Signature) -> float | None:
    defaults = [each.default for each in signature.parameters.values() if _EPSILON.fullmatch(each.name.lower())]
    if len(defaults) == 1 and isinstance(defaults[0], int | float) and 0 <= defaults[0] <= LARGEST_EPS:
        return float(defaults[0])
    return None
