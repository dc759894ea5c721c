"""Patches modules just after a program imports them. Nothing is imported that it does not import itself."""

import functools
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], object]


class _PatchingLoader(importlib.abc.Loader):
    """Stands in for a module's own loader, until the module is run."""

    def __init__(self, loader: Any, patches: Sequence[Patch]) -> None:
        self.loader, self.patches = loader, patches

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType | None:
        return self.loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__spec__.loader = module.__loader__ = self.loader
        self.loader.exec_module(module)
        for patch in self.patches:
            patch(module)


class _PatchingFinder(importlib.abc.MetaPathFinder):
    """Runs patches on a module once it is imported, whichever finder finds it."""

    def __init__(self) -> None:
        self.patches: dict[str, list[Patch]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        """Return what the other finders find, with a loader that patches."""
        patches = self.patches.pop(name, None)  # another finder may ask all of them in turn, as this one does
        if patches is None:
            return None
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self.patches[name] = patches
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader, patches)
        return spec


@functools.cache
def _finder() -> _PatchingFinder:
    finder = _PatchingFinder()
    sys.meta_path.insert(0, finder)
    return finder


def after_import(name: str, patch: Patch) -> None:
    """Patch a module now if it is loaded, and otherwise when it is."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        _finder().patches.setdefault(name, []).append(patch)
