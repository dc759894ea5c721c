"""Turns an `--impl` value into something to call. Loading runs in launchers and ranks, never in pytest."""

import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from clipcheck.adapters import ADAPTERS, DEFAULTS, Adapter
from clipcheck.api import Case, Clipper, Context, Implementation, Trainer
from clipcheck.core.errors import InputError, suggest
from clipcheck.core.features import FEATURES, OPTIONAL_STEP_FEATURES
from clipcheck.runners.launcher import PreloadError

OPTIONAL_KEYWORDS = ("error_if_nonfinite", "foreach")
ENTRY_POINTS = "clipcheck.implementations"

Kind = Literal["function", "clipper", "trainer"]


@dataclass(frozen=True)
class Subject:
    """Names an implementation that was asked for."""

    name: str
    """The user wrote this, and the results show it."""
    target: str
    """This is `module:attribute`, or `/absolute/file.py:attribute`."""
    install: str = ""


@dataclass(frozen=True)
class Declaration:
    """Holds what the pytest side needs to know of a loaded implementation."""

    kind: Kind
    eps: float
    package: str | None
    version: str | None
    shim: str | None
    target: str
    keywords: tuple[str, ...]
    """clipcheck passes these parameters of its signature by keyword."""


def named_adapters() -> dict[str, Adapter]:
    """Return the built-in adapters, and those that installed packages register as entry points."""
    registered = importlib.metadata.entry_points(group=ENTRY_POINTS)
    return {**{point.name: Adapter(f"{point.module}:{point.attr}") for point in registered}, **ADAPTERS}


def is_installed(adapter: Adapter) -> bool:
    """Return whether the adapter's framework can be found, without importing it."""
    return importlib.util.find_spec(adapter.module) is not None


def resolve(names: Iterable[str]) -> list[Subject]:
    """Return the subjects that `--impl` values name, checked as far as they can be without importing anything."""
    adapters = named_adapters()
    installed = [name for name, adapter in adapters.items() if is_installed(adapter)]
    wanted: list[str] = []
    for name in names:
        if name == "all":
            wanted.extend(installed)
        else:
            wanted.append(name.strip())
    return [_resolve(name, adapters) for name in dict.fromkeys(wanted or DEFAULTS)]


def _resolve(name: str, adapters: dict[str, Adapter]) -> Subject:
    if adapter := adapters.get(name):
        if not is_installed(adapter):
            raise InputError(f"--impl {name}: {adapter.module} is not installed. Run: {adapter.install}")
        return Subject(name, adapter.target, adapter.install)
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
        return Subject(name, name)
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"--impl {name}: there is no file {path}. Paths are relative to {Path.cwd()}.")
    return Subject(name, f"{path}:{attribute}")


class BareFunction(Clipper):
    """Presents `fn(parameters, max_norm, norm_type)` as a clipper that needs no facts."""

    def __init__(self, function: Callable[..., Any], named: frozenset[str]) -> None:
        self._function = function
        self._named = named
        self.limits = {
            "plain-shards": "a bare function cannot know that a plain tensor is a shard; write a Clipper",
            "tied": "a bare function cannot know that a weight is tied across stages; write a Clipper",
        }
        if "pp_mesh" not in named:
            self.limits = {"pipeline": "its signature does not name pp_mesh", **self.limits}

    def arguments(self, parameters: Any, max_norm: Any, norm_type: Any, pp_mesh: Any) -> tuple[tuple, dict]:
        """Return the positional and keyword arguments that fit the function's signature."""
        keywords = {"pp_mesh": pp_mesh} if "pp_mesh" in self._named else {}
        if "norm_type" not in self._named:
            return (parameters, max_norm, norm_type), keywords
        if "max_norm" not in self._named:
            return (parameters, max_norm), {"norm_type": norm_type, **keywords}
        return (parameters,), {"max_norm": max_norm, "norm_type": norm_type, **keywords}

    def clip(self, parameters: Any, max_norm: Any, norm_type: Any, context: Context, **options: Any) -> Any:
        """Call the function, and return what it returns."""
        positional, keywords = self.arguments(parameters, max_norm, norm_type, context.pp_mesh)
        return self._function(*positional, **keywords, **options)


@dataclass(frozen=True)
class Loaded:
    """Holds an imported implementation. `make` returns the clipper or trainer for one case."""

    make: Callable[[], Any]
    kind: Kind
    keywords: frozenset[str] = frozenset()


def adapt(found: Any) -> Loaded:
    """Work out which kind of implementation an object is, and check its signature."""
    if isinstance(found, Trainer):
        return Loaded(lambda: found, "trainer")
    if isinstance(found, type) and issubclass(found, Trainer):
        return Loaded(found, "trainer")
    if isinstance(found, Clipper) or (isinstance(found, type) and issubclass(found, Clipper)):
        make = found if isinstance(found, type) else lambda: found
        clip = make().clip
        _check_signature(clip, (None,) * 4, {}, "clip(self, parameters, max_norm, norm_type, context)")
        return Loaded(make, "clipper", _keyword_names(clip))
    if isinstance(found, type):
        raise InputError(f"{found.__name__} is a class. Make it a subclass of clipcheck.Clipper or clipcheck.Trainer.")
    if not callable(found):
        raise InputError(f"it is a {type(found).__name__}, not a function. Name a function or a Clipper.")
    if inspect.iscoroutinefunction(found) or inspect.isgeneratorfunction(found):
        raise InputError("calling it would not run it. Make it an ordinary function that returns the norm.")
    named = _keyword_names(found)
    positional, keywords = BareFunction(found, named).arguments(None, None, None, None)
    _check_signature(found, positional, keywords, "fn(parameters, max_norm, norm_type)")
    return Loaded(lambda: BareFunction(found, named), "function", named)


def _keyword_names(function: Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))


def _check_signature(function: Callable[..., Any], positional: tuple, keywords: dict, form: str) -> None:
    signature = inspect.signature(function)
    options = {name: None for name in OPTIONAL_KEYWORDS if name in _keyword_names(function)}
    try:
        signature.bind(*positional, **keywords)
        signature.bind(*positional, **keywords, **options)
    except TypeError as error:
        raise InputError(
            f"its signature is {signature}, which does not fit ({error}). It must be callable as {form}; "
            "give any other parameter a default, or wrap it in a small function."
        ) from error


@functools.cache
def load(subject: Subject) -> Loaded:
    """Import an implementation, once in each process, and adapt it."""
    source, _, attribute = subject.target.rpartition(":")
    found: Any = _import(source)
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [name for name in dir(found) if callable(getattr(found, name, None))]
            raise InputError(f"{source} has no {part!r}.{suggest(part, public) or ' Check the name.'}")
        found = getattr(found, part)
    return adapt(found)


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(source)
    path = Path(source)
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_under_test"
    specification = importlib.util.spec_from_file_location(name, path)
    assert specification is not None and specification.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def declare(subject: Subject) -> Declaration:
    """Load an implementation and read its declarations. Any failure becomes one message for the user."""
    try:
        loaded = load(subject)
        instance: Implementation = loaded.make()
        if unknown := instance.limits.keys() - FEATURES.keys():
            feature = min(unknown)
            raise InputError(f"its limits name an unknown feature, {feature!r}.{suggest(feature, FEATURES)}")
        eps = float(instance.eps)
    except InputError as error:
        raise PreloadError(str(error)) from error
    except BaseException as error:
        ours = (__file__, "<frozen", os.sep + "importlib")
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not any(o in f.filename for o in ours)]
        trace = "".join(traceback.format_list(frames[-4:]) + traceback.format_exception_only(error))
        step = f"Install what it needs: {subject.install}" if subject.install else "Fix that and run again."
        raise PreloadError(f"it could not be loaded.\n{trace}{step}") from error
    keywords = tuple(sorted(loaded.keywords & {*OPTIONAL_KEYWORDS, "pp_mesh", "max_norm", "norm_type"}))
    version = _version(instance.package)
    return Declaration(loaded.kind, eps, instance.package, version, instance.shim, subject.target, keywords)


def _version(package: str | None) -> str | None:
    if package in ("torch", "clipcheck"):
        return str(sys.modules[package].__version__)
    try:
        return importlib.metadata.version(package) if package else None
    except importlib.metadata.PackageNotFoundError:
        return None


def why_unsupported(subject: Subject, case: Case) -> str | None:
    """Return why the case is outside the implementation's contract, or None if it is inside."""
    loaded = load(subject)
    instance = loaded.make()
    if isinstance(instance, Trainer):
        needs = [*case.layout, *(feature for feature in OPTIONAL_STEP_FEATURES if feature in case.features)]
        if lacking := [need for need in needs if need not in instance.handles]:
            return f"the trainer does not handle {lacking[0]}"
    if "measure-only" in case.features and not instance.measures:
        return "it does not declare a measure-only mode"
    for keyword in OPTIONAL_KEYWORDS:
        if keyword in case.features and keyword not in loaded.keywords:
            return f"its signature does not name {keyword}"
    reason = instance.unsupported(case)
    return str(reason) if reason else None
