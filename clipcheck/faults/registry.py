"""Collects the faults as their modules are imported."""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T", bound=type)


class CatalogueEntry(NamedTuple):
    """Describes a wrong implementation, and how clipcheck is expected to catch it."""

    name: str
    implementation: type
    cause: str
    """The diagnosis is expected to name this cause."""
    shown_by: str
    """This is the id of one case that it fails."""
    device: Literal["cpu", "sim"] = "cpu"
    """This is sim for a fault that only GPUs show."""


REGISTERED: dict[str, CatalogueEntry] = {}


def fault(name: str, cause: str, shown_by: str, device: Literal["cpu", "sim"] = "cpu") -> Callable[[T], T]:
    """Return a decorator that registers a class as a fault."""

    def register(implementation: T) -> T:
        REGISTERED[name] = CatalogueEntry(name, implementation, cause, shown_by, device)
        return implementation

    return register
