"""Imports a subject's module. What the user named is taken from the current folder first, as `python -m` takes it."""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from clipcheck.core.errors import InputError


@functools.cache
def import_source(source: str, is_local: bool) -> ModuleType:
    """Import a module by its name, or a file by its absolute path."""
    if not is_local:
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(source)
    if source.endswith(".py"):
        with _searched_first(Path(source).parent, Path.cwd()):
            return _import_file(Path(source))
    with _searched_first(Path.cwd()):
        return _import_module(source)


@contextlib.contextmanager
def _searched_first(*folders: Path) -> Iterator[None]:
    """Afterwards they move behind the standard library, so that they shadow none of clipcheck's later imports from it.

    They stay ahead of installed packages, for what the implementation imports only when it is called.
    """
    entries = list(map(str, folders))
    sys.path[:0] = entries
    try:
        yield
    finally:
        for entry in entries:
            if entry in sys.path:
                sys.path.remove(entry)
        standard = Path(sysconfig.get_path("stdlib"))
        places = [i for i, entry in enumerate(sys.path) if Path(entry) in (standard, standard / "lib-dynload")]
        behind = max(places, default=-1) + 1
        sys.path[behind:behind] = entries


def _import_file(path: Path) -> ModuleType:
    is_taken = path.stem in sys.modules or path.stem in sys.stdlib_module_names
    name = f"{path.stem}_under_test" if is_taken else path.stem
    specification = importlib.util.spec_from_file_location(name, path)
    assert specification is not None and specification.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    """If the current folder holds the module, the result is that file or a refusal, and never another copy."""
    parts = name.split(".")
    stem = Path.cwd().joinpath(*parts)
    local = next((file for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file()), None)
    if local is None:
        return importlib.import_module(name)
    for depth in range(1, len(parts)):
        _claim_namespace(parts[:depth])
    specification = importlib.util.find_spec(name)
    if specification is None or Path(specification.origin or "").resolve() != local.resolve():
        return _instead_of_another_copy(name, local)
    return importlib.import_module(name)


def _claim_namespace(parts: list[str]) -> None:
    """Python would prefer an installed package to a folder here that has no `__init__.py`."""
    name, folder = ".".join(parts), Path.cwd().joinpath(*parts)
    if name in sys.modules or (folder / "__init__.py").is_file():
        return
    installed = importlib.util.find_spec(name)
    if installed and installed.origin:
        specification = importlib.machinery.ModuleSpec(name, None, is_package=True)
        specification.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(specification)


def _instead_of_another_copy(name: str, local: Path) -> ModuleType:
    """A single file can be loaded under another name. A package's own imports would reach the other copy."""
    if local.name == f"{name}.py":
        return _import_file(local)
    top = name.partition(".")[0]
    raise InputError(
        f"the current folder has {local}, but Python takes {top} from {location(top)}. "
        "Run from another folder to test that copy, or install this one in its place."
    )


def location(module: str) -> str:
    """Return the file that a top-level module comes from or, for a namespace package, its first folder."""
    specification = importlib.util.find_spec(module)
    if specification is None:
        return ""
    return specification.origin or next(iter(specification.submodule_search_locations or ()), "")
