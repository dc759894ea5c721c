"""Turns CUDA graphs off where a framework lets them be. A replayed graph runs no Python, so nothing could see it."""

import functools
from collections.abc import Callable
from typing import Any

from clipcheck.core.wrapping import Function, wrap_on_import


def _unwrapped(*args: Any, **kwargs: Any) -> Any:
    """Stand in for a function that takes a callable first, and returns one that computes the same through a graph."""
    return next(iter([*args, *kwargs.values()]))


_SWITCHES: tuple[tuple[str, str, Function], ...] = (
    ("torch.cuda", "make_graphed_callables", _unwrapped),
    ("torchtitan.distributed.cudagraph", "wrap_with_cuda_graph", _unwrapped),
    ("torchtitan.distributed.cuda_graph", "cuda_graphs_supported", lambda: False),
)


def turn_off(say: Callable[[str], None]) -> None:
    """Replace each of those functions. `say` gets a note if the job calls one."""

    def without_graphs(stand_in: Function, _: Function, /, *args: Any, **kwargs: Any) -> Any:
        say("Its CUDA graphs were turned off.")
        return stand_in(*args, **kwargs)

    for module, name, stand_in in _SWITCHES:
        wrap_on_import(module, name, functools.partial(without_graphs, stand_in))
