"""Names a function in a way that can be sent to another process without importing its module here."""

import importlib
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RemoteFunction:
    """Refers to a function by name. It can be pickled, and only the process that calls it imports its module.

    The process that owns a pool must never import torch, and yet it sends its ranks functions that need torch.
    """

    module: str
    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Import the module, call the function, and return its result."""
        return getattr(importlib.import_module(self.module), self.name)(*args, **kwargs)

    @property
    def __name__(self) -> str:
        """Return the function's name, as an ordinary function gives it, for use in messages."""
        return self.name
