"""Loads an implementation, and presents a function or a clipper in the one form that the harness calls."""

import dataclasses
import functools
import importlib.metadata
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from clipcheck.api import Case, Clipper, Context, Implementation, Trainer
from clipcheck.core.errors import InputError, suggest
from clipcheck.core.features import FEATURES
from clipcheck.core.policies import Policies
from clipcheck.core.results import ImplRecord
from clipcheck.runners.launcher import PreloadError
from clipcheck.subjects.binding import CLIPPER_ROLES, FUNCTION_ROLES, Binding, bind
from clipcheck.subjects.importing import import_source, location
from clipcheck.subjects.naming import Subject

Kind = Literal["function", "clipper", "trainer"]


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
    file: str = field(compare=False)
    """It was loaded from here or, for a built-in adapter, its framework was. This may differ between nodes."""
    policies: Policies = field(default_factory=Policies)

    def to_record(self) -> ImplRecord:
        """Return what the results file keeps of it."""
        fields: dict[str, Any] = {**vars(self), "policies": self.policies.declared()}
        return ImplRecord(**fields)


class BareFunction(Clipper):
    """Presents `fn(parameters, max_norm, norm_type)` as a clipper that needs no facts."""

    def __init__(self, function: Callable[..., Any], binding: Binding) -> None:
        self._function = function
        self._binding = binding
        if binding.eps is not None:
            self.eps = binding.eps

    def clip(self, parameters: Any, max_norm: Any, norm_type: Any, context: Context, **options: Any) -> Any:
        """Call the function, and return what it returns."""
        positional, keywords = self._binding.arguments(parameters, max_norm, norm_type)
        if "pp_mesh" in self._binding.options:
            keywords["pp_mesh"] = context.pp_mesh
        return self._function(*positional, **keywords, **options)


class _Reordered(Clipper):
    """Presents a clipper whose `clip` takes its arguments in another order."""

    def __init__(self, inner: Clipper, binding: Binding) -> None:
        self._inner: Any = inner
        self._binding = binding
        self.eps, self.package, self.shim = inner.eps, inner.package, inner.shim
        self.limits, self.measures = inner.limits, inner.measures

    def unsupported(self, case: Case) -> str | None:
        return self._inner.unsupported(case)

    def logged(self, norm: Any) -> float:
        return self._inner.logged(norm)

    def clip(self, parameters: Any, max_norm: Any, norm_type: Any, context: Context, **options: Any) -> Any:
        positional, keywords = self._binding.arguments(parameters, max_norm, norm_type, context)
        return self._inner.clip(*positional, **keywords, **options)


@dataclass(frozen=True)
class Loaded:
    """Holds an imported implementation. `make` returns the clipper or trainer for one case."""

    make: Callable[[], Any]
    kind: Kind
    keywords: tuple[str, ...] = ()


def adapt(impl: Any) -> Loaded:
    """Work out which kind of implementation an object is, and check its signature."""
    kind, make = (impl, impl) if isinstance(impl, type) else (type(impl), lambda: impl)
    if issubclass(kind, Trainer):
        return Loaded(make, "trainer")
    if issubclass(kind, Clipper):
        binding = bind(make().clip, CLIPPER_ROLES)
        return Loaded((lambda: _Reordered(make(), binding)) if binding.keywords else make, "clipper", binding.names)
    if isinstance(impl, type):
        raise InputError(f"{impl.__name__} is a class. Make it a subclass of clipcheck.Clipper or clipcheck.Trainer.")
    if not callable(impl):
        raise InputError(f"it is a {type(impl).__name__}, not a function. Name a function or a Clipper.")
    if inspect.iscoroutinefunction(impl) or inspect.isgeneratorfunction(impl):
        raise InputError("calling it would not run it. Make it an ordinary function that returns the norm.")
    binding = bind(impl, FUNCTION_ROLES)
    return Loaded(lambda: BareFunction(impl, binding), "function", binding.names)


@functools.cache
def load(subject: Subject) -> Loaded:
    """Import an implementation, once in each process, and adapt it."""
    source, _, attribute = subject.target.rpartition(":")
    impl: Any = import_source(source, subject.is_local)
    for part in attribute.split("."):
        if not hasattr(impl, part):
            public = [name for name in dir(impl) if callable(getattr(impl, name, None))]
            raise InputError(f"{source} has no {part!r}.{suggest(part, public) or ' Check the name.'}")
        impl = getattr(impl, part)
    return adapt(impl)


def policies_of(instance: Implementation) -> Policies:
    """Return what a trainer declares. Raises `InputError` for a value that is not one of the choices."""
    if not isinstance(instance, Trainer):
        return Policies()
    try:
        return Policies(**{policy.name: getattr(instance, policy.name) for policy in dataclasses.fields(Policies)})
    except ValueError as error:
        raise InputError(str(error).replace("Policies.", "its ", 1)) from error


def declare(subject: Subject) -> Declaration:
    """Load an implementation and read its declarations. Any failure becomes one message for the user."""
    try:
        loaded = load(subject)
        instance: Implementation = loaded.make()
        if unknown := instance.limits.keys() - FEATURES.keys():
            feature = min(unknown)
            raise InputError(f"its limits name an unknown feature, {feature!r}.{suggest(feature, FEATURES)}")
        eps, policies = float(instance.eps), policies_of(instance)
    except InputError as error:
        raise PreloadError(str(error)) from error
    except BaseException as error:
        ours = (f"{Path(__file__).parent}{os.sep}", "<frozen", os.sep + "importlib")
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not any(o in f.filename for o in ours)]
        trace = "".join(traceback.format_list(frames[-4:]) + traceback.format_exception_only(error))
        step = f"Install what it needs: {subject.install}" if subject.install else "Fix that and run again."
        raise PreloadError(f"it could not be loaded.\n{trace}{step}") from error
    version, file = _version(instance.package), _file(subject, instance.package)
    return Declaration(
        loaded.kind, eps, instance.package, version, instance.shim, subject.target, loaded.keywords, file, policies
    )


def _file(subject: Subject, package: str | None) -> str:
    if subject.framework and package != "clipcheck":
        return location(subject.framework)
    module = import_source(subject.target.rpartition(":")[0], subject.is_local)
    return getattr(module, "__file__", None) or ""


def _version(package: str | None) -> str | None:
    if package in ("torch", "clipcheck"):
        return str(sys.modules[package].__version__)
    try:
        return importlib.metadata.version(package) if package else None
    except importlib.metadata.PackageNotFoundError:
        return None
