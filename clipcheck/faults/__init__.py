"""Wrong implementations, each a small departure from right code. Run one with `--impl fault:NAME`."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T", bound=type)

_MODULES = ("counting", "arithmetic", "scaling", "communicating", "steps")


class Fault(NamedTuple):
    name: str
    implementation: type
    cause: str
    """The diagnosis that it should get."""
    shown_by: str
    """The id of one case that it fails."""
    device: str = "cpu"
    """It is sim for a fault that only GPUs show."""


_found: dict[str, Fault] = {}


def fault(name: str, cause: str, shown_by: str, device: str = "cpu") -> Callable[[T], T]:
    def register(implementation: T) -> T:
        _found[name] = Fault(name, implementation, cause, shown_by, device)
        return implementation

    return register


@functools.cache
def catalogue() -> dict[str, Fault]:
    """Imports torch."""
    for module in _MODULES:
        importlib.import_module(f"{__name__}.{module}")
    return _found


class _ByName:
    """Makes each fault an attribute, which is how any implementation is loaded."""

    def __getattr__(self, name: str) -> Any:
        if name not in catalogue():
            raise AttributeError(name)
        return catalogue()[name].implementation

    def __dir__(self) -> list[str]:
        return list(catalogue())


by_name = _ByName()
