"""Says which code an `--impl` value names, without importing it."""

import importlib.metadata
import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from clipcheck.adapters import ADAPTERS, DEFAULTS, Adapter
from clipcheck.core.errors import InputError, suggest

ENTRY_POINTS = "clipcheck.implementations"


@dataclass(frozen=True)
class Subject:
    """Names an implementation that was asked for."""

    name: str
    """The user wrote this, and the results show it."""
    target: str
    """This is `module:attribute`, or `/absolute/file.py:attribute`."""
    install: str = ""
    framework: str = ""
    """For a built-in adapter, this is the top-level module of the framework that it calls."""
    is_local: bool = False
    """The user named the module or file, so the current folder comes before what is installed."""
    needs_cuda: bool = False


def _target(point: importlib.metadata.EntryPoint) -> str:
    return f"{point.module}:{point.attr}"


def named_adapters() -> dict[str, Adapter]:
    """Return the built-in adapters, and those that installed packages register as entry points."""
    registered = importlib.metadata.entry_points(group=ENTRY_POINTS)
    return {**{point.name: Adapter(_target(point)) for point in registered}, **ADAPTERS}


def clashes() -> dict[str, str]:
    """Return each name that stands for more than one thing, with words for those things."""
    meanings = {name: {adapter.target: f"the built-in {adapter.target}"} for name, adapter in ADAPTERS.items()}
    meanings["all"] = {"": "every installed implementation"}
    for point in importlib.metadata.entry_points(group=ENTRY_POINTS):
        owner = point.dist.name if point.dist else "a package"
        meanings.setdefault(point.name, {}).setdefault(_target(point), f"{_target(point)}, registered by {owner}")
    return {name: " and ".join(targets.values()) for name, targets in meanings.items() if len(targets) > 1}


def is_installed(adapter: Adapter) -> bool:
    """Return whether the adapter's framework can be found, without importing it."""
    return importlib.util.find_spec(adapter.module) is not None


def resolve(names: Iterable[str]) -> list[Subject]:
    """Return the subjects that `--impl` values name, checked as far as they can be without importing anything."""
    adapters, clashing = named_adapters(), clashes()
    wanted: list[str] = []
    for name in names:
        if name == "all":
            wanted += [*clashing, *(key for key, adapter in adapters.items() if is_installed(adapter))]
        else:
            wanted.append(name.strip())
    for name in wanted or DEFAULTS:
        if name in clashing:
            raise InputError(
                f"--impl {name}: the name stands for both {clashing[name]}. Give the one you mean as "
                "--impl pkg.module:name, or rename the entry point and install its package again."
            )
    return [_resolve(name, adapters) for name in dict.fromkeys(wanted or DEFAULTS)]


def _resolve(name: str, adapters: dict[str, Adapter]) -> Subject:
    if adapter := adapters.get(name):
        if not is_installed(adapter):
            raise InputError(f"--impl {name}: {adapter.module} is not installed. Run: {adapter.install}")
        framework = adapter.module if name in ADAPTERS else ""
        return Subject(name, adapter.target, adapter.install, framework, needs_cuda=adapter.needs_cuda)
    source, _, attribute = name.rpartition(":")
    if source == "fault" and attribute:
        return Subject(name, f"clipcheck.faults:by_name.{attribute}")
    if not source or not attribute:
        hint = suggest(name, adapters)
        if not hint and name.endswith(".py"):
            hint = f" Name the function too: {name}:my_clip."
        raise InputError(
            f"--impl {name}: unknown implementation.{hint} Give one of {', '.join(adapters)}, all, "
            "pkg.module:name or path/file.py:name."
        )
    if not source.endswith(".py"):
        return Subject(name, name, is_local=True)
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"--impl {name}: there is no file {path}. Paths are relative to {Path.cwd()}.")
    return Subject(name, f"{path}:{attribute}", is_local=True)
