"""Each fault is a wrong implementation: a small departure from right code. Run one with `--impl fault:NAME`."""

import functools
import importlib
from types import SimpleNamespace

from clipcheck.faults.registry import REGISTERED, CatalogueEntry

_MODULES = ("counting", "arithmetic", "scaling", "communicating", "inputs", "steps", "combinations", "hidden")


@functools.cache
def catalogue() -> dict[str, CatalogueEntry]:
    """Return every fault by its name. This imports torch."""
    for module in _MODULES:
        importlib.import_module(f"{__name__}.{module}")
    return REGISTERED


def __getattr__(name: str) -> SimpleNamespace:
    """Make `by_name` on first use. Each fault is an attribute of it, which is how any implementation is loaded."""
    if name != "by_name":
        raise AttributeError(name)
    return SimpleNamespace(**{entry.name: entry.implementation for entry in catalogue().values()})
