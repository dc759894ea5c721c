"""The arguments of a clip, and the rule that says which parameter of a signature stands for which.

A name that says what a parameter is for decides. A parameter with another name may stand for an argument, unless its
name or its default says that it is for something else. The suite and the audit call a clip by this rule, and the
recorder reads a job's calls by it.
"""

import enum
import inspect
import re
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

from clipcheck.core.errors import InputError
from clipcheck.core.norms import parse_norm

LARGEST_EPS = 1e-4
"""A larger number is no guard against dividing by zero."""


class Argument(enum.StrEnum):
    """What a parameter of a clip can stand for. Each value is the usual name."""

    PARAMETERS = "parameters"
    MAX_NORM = "max_norm"
    NORM_TYPE = "norm_type"
    CONTEXT = "context"
    MODEL = "model"
    TOTAL_NORM = "total_norm"
    """The norm, for a function that only scales."""
    EPS = "eps"


_NAMES = {
    Argument.PARAMETERS: r"(model_|named_)?param(eter)?s|param(eter)?_list|weights|tensors",
    Argument.MAX_NORM: r"(\w+_)?max(imum)?_?(\w+_)?(norm|value|val|grad|gradient)|thresh(old)?|limit"
    r"|(grad(ient)?_)?clip(ping)?(_grad(ient)?)?(_norm)?(_(value|val|threshold))?|norm_(max|limit|threshold)",
    Argument.NORM_TYPE: r"p|lp|ord|order|p_?(norm|ord|order)|(\w+_)?norm_?(type|kind|ord|order|p)",
    Argument.CONTEXT: r"context|ctx",
    Argument.MODEL: r"model|model_parts|module",
    Argument.TOTAL_NORM: r"total_norm|global_norm",
    Argument.EPS: r"(\w+_)?eps(ilon)?",
}
_OTHER_THINGS = re.compile(
    r"(\w+_)?(groups?|pg|mesh|mpu|rank|world|device|dtype|stream|async|model|module|optimizer|scaler|loss|config|cfg"
    r"|steps?|epoch|iter|iteration|lr|tol|tolerance|tiny|verbose|debug|log|logger|foreach|nonfinite)(_\w+)?"
    r"|(grad|inv)_scale"
)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return a function's signature. A wrapper that spells out its own parameters has those, whatever it wraps."""
    if inspect.isfunction(function) and not function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        return inspect.signature(function, follow_wrapped=False)
    return inspect.signature(function)


def single_parameters(signature: inspect.Signature) -> list[Parameter]:
    """Return the parameters other than `*args` and `**kwargs`."""
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return [parameter for parameter in signature.parameters.values() if parameter.kind not in variadic]


def argument_of(name: str) -> Argument | None:
    """Return the argument that a parameter's name asks for, if it asks for one."""
    for argument, pattern in _NAMES.items():
        if re.fullmatch(pattern, name.lower().strip("_")):
            return argument
    return None


def named_for(argument: Argument, parameters: Sequence[Parameter]) -> list[Parameter]:
    """Return the parameters whose names have the best claim to an argument. More than one leaves it in doubt.

    The usual name wins. Then comes a threshold that is called a norm, and then a parameter that needs a value.
    """
    if usual := [parameter for parameter in parameters if parameter.name == argument]:
        return usual
    claims = [claim for claim in parameters if argument_of(claim.name) is argument and suits(claim.default, argument)]
    starts_with_p = claims and claims[0] is parameters[0] and claims[0].name == "p"
    if starts_with_p and not named_for(Argument.PARAMETERS, parameters):  # it is then short for the parameters
        del claims[0]
    if argument is Argument.MAX_NORM:
        claims = [claim for claim in claims if "norm" in claim.name.lower()] or claims
    return [claim for claim in claims if claim.default is Parameter.empty] or claims


def may_stand_for(parameter: Parameter, argument: Argument) -> bool:
    """Return whether a parameter could be an argument that no name asks for."""
    asked_for = argument_of(parameter.name)
    if asked_for is Argument.EPS or not suits(parameter.default, argument):
        return False
    if argument in (Argument.MAX_NORM, Argument.NORM_TYPE):
        return asked_for in (None, argument) and not _OTHER_THINGS.fullmatch(parameter.name.lower())
    return True


def suits(value: Any, argument: Argument) -> bool:
    """Return false for a flag, a number or a word that could not be a value of the argument."""
    if not isinstance(value, int | float | str):
        return True
    if isinstance(value, bool):
        return False
    if argument is Argument.NORM_TYPE:
        try:
            parse_norm(str(value))
        except InputError:
            return value == "fro"
        return True
    return argument is Argument.MAX_NORM and not isinstance(value, str) and not 0 < value <= LARGEST_EPS
