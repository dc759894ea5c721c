"""What a diagnosis works from, and what it finds."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from clipcheck.core.records import Call, Check

T = TypeVar("T")


class Cause(NamedTuple):
    kind: str
    """One of the names in docs/diagnosis.md."""
    sentence: str
    detail: str = ""
    """Tells apart findings of one kind, such as two different exceptions."""


def unexplained(evidence: str) -> Cause:
    return Cause("unexplained", f"No known cause fits the evidence: {evidence.rstrip('. ')}.")


NEVER_CLIPS = 2.0**40
"""The max_norm of a probe."""


class ProbeFailed(Exception):
    """The implementation raised, hung or returned no number on a probe."""


@dataclass(frozen=True, eq=False)
class Member:
    """One logical parameter that has a gradient."""

    name: str
    placement: str
    group: Hashable
    """Equal for parameters that right code treats alike."""
    ranks: np.ndarray
    """All the ranks, arranged along the axes."""
    roles: Mapping[str, str]
    """For each axis, in order: "split", "partial", "replica", "stage" or "tied"."""
    sizes: np.ndarray
    """How many elements each rank holds."""

    def __str__(self) -> str:
        return f"`{self.name}` {self.placement if self.placement.startswith('(') else f'({self.placement})'}"


class Spike(NamedTuple):
    """In a probe, every gradient is zero but for its spikes."""

    param: str
    element: int
    values: np.ndarray
    """By rank."""


class Variant(NamedTuple):
    """The failing call again, with one thing about it made ordinary."""

    trigger: str
    """"scale", "dtype", "history", "threshold", or words for whatever else was changed."""
    failed: Callable[[], Sequence[str]]
    cause: Callable[[], Cause] | None = None
    """Why it fails too, if it does."""


class Lab(Protocol):
    """Calls the implementation again, where the failure happened."""

    @property
    def members(self) -> Sequence[Member]: ...

    @property
    def twins(self) -> Sequence[Variant]: ...

    def powers(self, name: str, summed: bool) -> np.ndarray:
        """By rank, the sum of |g|^p (the maximum, for inf) in the failing call, Partial parts summed or not."""

    def probe(self, probes: Sequence[Sequence[Spike]]) -> list[np.ndarray]:
        """For each probe in turn, the norm that each rank reports."""

    def remember(self, key: Hashable, measure: Callable[[], T]) -> T:
        """Measure once for all the failures of this implementation, layout and norm."""


@dataclass(frozen=True)
class Evidence:
    p: float
    call: Call
    checks: Mapping[str, Check]
    failed: Sequence[str]
    lab: Lab | None
    """None where the implementation cannot be called again."""


def power(values: np.ndarray, p: float) -> float:
    sizes = np.abs(values)
    return float(sizes.max(initial=0.0) if math.isinf(p) else (sizes**p).sum())


def number(value: float) -> str:
    return f"{value:.6g}"


def some(names: Sequence[str], most: int = 2) -> str:
    """'`a`, `b` and 3 more'."""
    shown = [f"`{name}`" for name in names[:most]]
    return f"{', '.join(shown)} and {len(names) - most} more" if len(names) > most else " and ".join(shown)
