"""A conformance suite for distributed gradient-norm clipping. The names below are the whole public API."""

from clipcheck.api import Batch, Case, Clipper, Context, Facts, Job, Trainer
from clipcheck.auditing import AuditResult, audit
from clipcheck.core.version import __version__ as __version__

__all__ = ["AuditResult", "Batch", "Case", "Clipper", "Context", "Facts", "Job", "Trainer", "audit"]
