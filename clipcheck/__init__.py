"""A conformance suite for distributed gradient-norm clipping. The names below are the whole public API."""

from clipcheck.api import Batch, Case, Clipper, Context, Facts, Job, Trainer
from clipcheck.auditing import AuditResult, audit

__version__ = "0.1.0.dev0"
__all__ = ["AuditResult", "Batch", "Case", "Clipper", "Context", "Facts", "Job", "Trainer", "audit"]
