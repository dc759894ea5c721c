"""Helps with data of millions of small objects."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pause the garbage collector, which would walk all the objects again and again while they are made."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Remembering:
    """Keeps what is worked out from it. It must not change after that."""

    def once(self, derive: Callable[[Self], T]) -> T:
        """Return `derive(self)`, which is called only the first time."""
        derived: dict[Callable[..., Any], Any] = vars(self).setdefault("derived", {})
        if derive not in derived:
            derived[derive] = derive(self)
        return derived[derive]
