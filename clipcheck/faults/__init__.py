"""Each fault is a wrong implementation: a small departure from right code. Run one with `--impl fault:NAME`."""

import functools
import importlib
from typing import Any

from clipcheck.faults.registry import REGISTERED, Fault

_MODULES = ("counting", "arithmetic", "scaling", "communicating", "inputs", "steps", "combinations", "hidden")


@functools.cache
def catalogue() -> dict[str, Fault]:
    """Return every fault by its name. This imports torch."""
    for module in _MODULES:
        importlib.import_module(f"{__name__}.{module}")
    return REGISTERED


class _ByName:
    """Makes each fault an attribute, which is how any implementation is loaded."""

    def __getattr__(self, name: str) -> Any:
        if name not in catalogue():
            raise AttributeError(name)
        return catalogue()[name].implementation

    def __dir__(self) -> list[str]:
        return list(catalogue())


by_name = _ByName()
