"""Holds the `Literal` fields of a dataclass to their values at run time."""

import functools
import typing
from typing import Any

from clipcheck.core.errors import suggest


@functools.cache
def _choices(kind: type) -> dict[str, tuple[Any, ...]]:
    hints = typing.get_type_hints(kind).items()
    return {name: typing.get_args(hint) for name, hint in hints if typing.get_origin(hint) is typing.Literal}


class CheckedLiterals:
    """A base for dataclasses that raise ValueError on a typo, which would otherwise make another case."""

    def __post_init__(self) -> None:
        kind: type = type(self)
        for name, choices in _choices(kind).items():
            value = getattr(self, name)
            if value not in choices:
                hint = suggest(str(value), map(str, choices))
                raise ValueError(f"{kind.__name__}.{name} cannot be {value!r}.{hint} It is one of {choices}.")
