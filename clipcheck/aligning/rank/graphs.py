"""Turns CUDA graphs off where a framework lets them be. A replayed graph runs no Python, so nothing could see it."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from clipcheck.core.importing import after_import

_WRAPPERS = {
    "torch.cuda": ("make_graphed_callables",),
    "torchtitan.distributed.cudagraph": ("wrap_with_cuda_graph",),
    "torchtitan.distributed.cuda_graph": ("wrap_with_cuda_graph", "wrap_fwd_bwd_with_cuda_graph"),
}
"""Each takes a function first, and returns one that computes the same through a graph."""


def turn_off(say: Callable[[str], None]) -> None:
    """Make those wrappers return the function as it is."""

    def unwrapped(*args: Any, **kwargs: Any) -> Any:
        say("Its CUDA graphs were turned off.")
        return next(iter([*args, *kwargs.values()]))

    def replace(names: tuple[str, ...], module: ModuleType) -> None:
        vars(module).update({name: unwrapped for name in names if hasattr(module, name)})

    for module, names in _WRAPPERS.items():
        after_import(module, functools.partial(replace, names))
