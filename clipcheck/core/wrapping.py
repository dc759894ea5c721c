"""Replaces a function of a user's job with a wrapper around it."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from clipcheck.core.importing import after_import

Function = Callable[..., Any]


def wrap(module: ModuleType, name: str, wrapper: Function) -> bool:
    """Have calls of a function, or of a `Class.method`, go to `wrapper(function, ...)`. Return whether it exists."""
    *path, last = name.split(".")
    owner: Any = module
    for part in path:
        owner = getattr(owner, part, None)
    attribute: Any = getattr(owner, "__dict__", {}).get(last)
    is_descriptor = isinstance(attribute, staticmethod | classmethod)
    function = attribute.__func__ if is_descriptor else attribute
    if not callable(function):
        return False

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    setattr(owner, last, type(attribute)(wrapped) if is_descriptor else wrapped)
    if owner is module:
        _replace_aliases(module, function, wrapped)
    return True


def _replace_aliases(module: ModuleType, function: Function, wrapped: Function) -> None:
    """A package may export a function of one of its modules. pickle takes it only if those are one object."""
    package = module.__name__.partition(".")[0]
    defined_in = getattr(inspect.unwrap(function), "__globals__", {}).get("__name__")
    for name in {module.__name__.rpartition(".")[0], getattr(function, "__module__", None), defined_in}:
        if name and name.partition(".")[0] == package and name in sys.modules:
            namespace = vars(sys.modules[name])
            namespace.update({alias: wrapped for alias, value in namespace.items() if value is function})


def wrap_on_import(module: str, name: str, wrapper: Function) -> None:
    """Do so as soon as the module is imported, if it ever is."""
    after_import(module, lambda loaded: wrap(loaded, name, wrapper))
