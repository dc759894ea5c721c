"""Holds the `Literal` fields of a dataclass to their values at run time."""

import functools
import typing
from typing import Any

from clipcheck.core.errors import suggest


@functools.cache
def _choices(kind: type) -> dict[str, tuple[tuple[Any, ...], bool]]:
    """Return each field's values, and whether it is a union, which may also hold a number or a tuple."""
    choices = {}
    for name, hint in typing.get_type_hints(kind).items():
        for member in (hint, *typing.get_args(hint)):
            if typing.get_origin(member) is typing.Literal:
                choices[name] = typing.get_args(member), member is not hint
    return choices


class CheckedLiterals:
    """A base for dataclasses that raise ValueError on a typo, which would otherwise make another case."""

    def __post_init__(self) -> None:
        kind: type = type(self)
        for name, (choices, is_union) in _choices(kind).items():
            value = getattr(self, name)
            if value not in choices and (isinstance(value, str) or not is_union):
                hint = suggest(str(value), map(str, choices))
                raise ValueError(f"{kind.__name__}.{name} cannot be {value!r}.{hint} It is one of {choices}.")
