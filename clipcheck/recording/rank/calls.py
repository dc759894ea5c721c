"""Shows the recorder the job's calls of torch's functions, for a short while after a backward pass."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from clipcheck import torch_private

Listener = Callable[[str, Sequence[Any]], None]
"""Takes the name of a function, or of the attribute that is set and then "=", and its arguments."""


class _Mode(TorchFunctionMode):
    """There is only one, since torch takes a mode out while it runs, and puts it back whatever has happened since."""

    def __init__(self) -> None:
        super().__init__()
        self.listeners: list[Listener] = []

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if args and not torch.compiler.is_compiling():
            name = getattr(function, "__name__", "")
            for listener in list(self.listeners):
                listener(f"{function.__self__.__name__}=" if name == "__set__" else name, args)
        return torch_private.without_the_jobs_wrapper(function)(*args, **(kwargs or {}))


_MODE = _Mode()


@contextlib.contextmanager
def watch_calls(listener: Listener) -> Iterator[None]:
    """Return a context in which the listener sees each call before it runs."""
    _MODE.listeners.append(listener)
    torch_private.place_function_mode(_MODE, True)
    try:
        yield
    finally:
        _MODE.listeners.remove(listener)
        torch_private.place_function_mode(_MODE, bool(_MODE.listeners))
