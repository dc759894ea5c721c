"""Finds a job's models, optimizers and meshes among its live objects, so that the script need not hand them over."""

import functools
import gc
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

LOADER_ITERATOR = "_BaseDataLoaderIter"
_BY_NAME = {"_PipelineStageBase", "DistributedOptimizer", "OLMoDDPOptimizer", LOADER_ITERATOR}
"""Instances of these classes are wanted too. Importing the classes would load what the job does not use."""


@functools.lru_cache(maxsize=4096)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def is_a(thing: Any, class_name: str) -> bool:
    """Return whether the object's class, or one that it inherits from, has this name."""
    kind: Any = type(thing)
    return class_name in _class_names(kind)


def _is_wanted(kind: type) -> bool:
    return issubclass(kind, nn.Module | Optimizer | DeviceMesh) or any(
        base.__name__ in _BY_NAME for base in type.mro(kind)
    )


class Heap:
    """Remembers the objects of interest without keeping them alive."""

    def __init__(self) -> None:
        self._objects: dict[int, weakref.ref] = {}
        self._names: dict[int, tuple[weakref.ref, str]] = {}

    def keep_name(self, tensor: Any, name: str) -> None:
        """Remember the name that a parameter was recorded under. A model may later be found inside another."""
        self._names[id(tensor)] = weakref.ref(tensor), name

    def name_of(self, tensor: Any) -> str | None:
        """Return that name, if it has one."""
        reference, name = self._names.get(id(tensor), (None, None))
        return name if reference is not None and reference() is tensor else None

    def add(self, thing: Any) -> bool:
        """Remember an object that a hook has seen, and return whether it is new. `gc.freeze` hides some from a scan."""
        known = self._objects.get(id(thing))
        if known is not None and known() is thing:
            return False
        self._objects[id(thing)] = weakref.ref(thing)
        return True

    def scan(self) -> None:
        """Look through every live object. Of the modules, only those inside no other are kept."""
        wanted: dict[type, bool] = {}
        things = self._alive()
        for thing in gc.get_objects():
            kind = type(thing)
            if kind not in wanted:
                wanted[kind] = _is_wanted(kind)
            if wanted[kind]:
                things.append(thing)
        left_out: set[int] = set()
        for module in (thing for thing in things if issubclass(type(thing), nn.Module)):
            is_being_made = "_modules" not in vars(module)
            left_out.update(map(id, [module] if is_being_made else nn.Module.children(module)))
        self._objects = {id(thing): weakref.ref(thing) for thing in things if id(thing) not in left_out}

    def _alive(self) -> list[Any]:
        return [thing for reference in self._objects.values() if (thing := reference()) is not None]

    def instances(self, kind: type) -> list[Any]:
        """Return the remembered objects of a class."""
        return [thing for thing in self._alive() if issubclass(type(thing), kind)]

    def named(self, class_name: str) -> Iterable[Any]:
        """Return the remembered objects of a class that has this name."""
        return [thing for thing in self._alive() if is_a(thing, class_name)]
