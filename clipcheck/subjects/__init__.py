"""Turns an `--impl` value into something to call. Loading runs in launchers and ranks, never in pytest."""

from clipcheck.subjects.contract import why_unsupported
from clipcheck.subjects.loading import BareFunction, Declaration, Loaded, adapt, declare, load, policies_of
from clipcheck.subjects.naming import Subject, clashes, is_installed, named_adapters, resolve

__all__ = [
    "BareFunction",
    "Declaration",
    "Loaded",
    "Subject",
    "adapt",
    "clashes",
    "declare",
    "is_installed",
    "load",
    "named_adapters",
    "policies_of",
    "resolve",
    "why_unsupported",
]
