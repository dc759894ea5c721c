"""Turns CUDA graphs off where a framework lets them be. A replayed graph runs no Python, so nothing could see it."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from clipcheck.core.importing import after_import


def _unwrapped(*args: Any, **kwargs: Any) -> Any:
    """Stand in for a function that takes a callable first, and returns one that computes the same through a graph."""
    return next(iter([*args, *kwargs.values()]))


_SWITCHES: tuple[tuple[str, str, Callable[..., Any]], ...] = (
    ("torch.cuda", "make_graphed_callables", _unwrapped),
    ("torchtitan.distributed.cudagraph", "wrap_with_cuda_graph", _unwrapped),
    ("torchtitan.distributed.cuda_graph", "cuda_graphs_supported", lambda: False),
)


def turn_off(say: Callable[[str], None]) -> None:
    """Replace each of those functions. `say` gets a note if the job calls one."""

    def replace(name: str, stand_in: Callable[..., Any], module: ModuleType) -> None:
        def without_graphs(*args: Any, **kwargs: Any) -> Any:
            say("Its CUDA graphs were turned off.")
            return stand_in(*args, **kwargs)

        setattr(module, name, without_graphs)

    for module, name, stand_in in _SWITCHES:
        after_import(module, functools.partial(replace, name, stand_in))
