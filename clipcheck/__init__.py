"""A conformance suite for distributed gradient-norm clipping. The names below are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

from clipcheck.api import Batch, Case, Clipper, Context, Facts, Job, OptimizerSettings, Trainer
from clipcheck.core.version import __version__ as __version__

if TYPE_CHECKING:
    from clipcheck.auditing import AuditResult, audit
    from clipcheck.calling import RunResult, check, parity, run

__all__ = [
    "AuditResult",
    "Batch",
    "Case",
    "Clipper",
    "Context",
    "Facts",
    "Job",
    "OptimizerSettings",
    "RunResult",
    "Trainer",
    "audit",
    "check",
    "parity",
    "run",
]

_HOMES = {"AuditResult": "auditing", "audit": "auditing"}
_HOMES |= dict.fromkeys(("RunResult", "check", "parity", "run"), "calling")
"""These are imported on first use, because a recorded job loads this package and may lack its dependencies."""

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'clipcheck' has no attribute {name!r}")
        return getattr(importlib.import_module(f"clipcheck.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
