"""A conformance suite for distributed gradient-norm clipping. The names below are the whole public API."""

from clipcheck.api import Batch, Case, Clipper, Context, Facts, Job, Trainer

__version__ = "0.1.0.dev0"
__all__ = ["Batch", "Case", "Clipper", "Context", "Facts", "Job", "Trainer"]
