"""How a diagnosis has the implementation called again: on a pool of ranks, inside a job, or in NumPy."""

import enum
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from clipcheck.core.observation import Observation

NEVER_CLIPS = 2.0**40
"""The max_norm of a probe."""


class Spike(NamedTuple):
    """One non-zero element on some ranks. In a probe, every gradient is zero but for its spikes."""

    param: str
    element: int
    """Its index among each rank's own elements."""
    values: np.ndarray
    """By rank. A rank that has no such element must have a zero here."""


class Trigger(enum.StrEnum):
    """What can be unusual about a call."""

    HISTORY = "history"
    """Other calls came before it."""
    THRESHOLD = "threshold"
    SCALE = "scale"
    DTYPE = "dtype"
    MIXED_DTYPES = "mixed-dtypes"
    GENERATOR = "generator"
    STRING_NORM = "string-norm"
    INTEGER_ARGUMENTS = "integer-arguments"
    STRIDED = "strided"
    BUCKET = "bucket"
    KEYWORDS = "keywords"
    PARTIAL_AVG = "partial-avg"
    PARTIAL_EXTREME = "partial-extreme"
    RANK_ORDER = "rank-order"
    MESH_NAMES = "mesh-names"
    COMPLEX = "complex"
    WEIGHT_DTYPE = "weight-dtype"
    WEIGHT_PLACEMENT = "weight-placement"
    FROZEN = "frozen"
    """A frozen parameter has a gradient."""
    SIZE = "size"
    COUNT = "count"
    NORM_ORDER = "norm-order"


class Variant(NamedTuple):
    """The same call, with one unusual thing about it made ordinary."""

    trigger: Trigger
    prober: "Prober"
    keywords: tuple[tuple[str, bool], ...] = ()
    """For `Trigger.KEYWORDS`, those that are left out."""
    keeping: "Prober | None" = None
    """Probes usually make everything ordinary. Those of this prober keep what the variant takes away."""


class Prober(Protocol):
    """Stands for one call of an implementation. `observe` and `probe` raise `RanksFailed` if the ranks go wrong.

    A prober may keep answers, but only for the same input, so that no cause depends on the order of cases.
    """

    def observe(self) -> Observation:
        """Make the call."""

    def probe(self, probes: Sequence[Sequence[Spike]]) -> list[np.ndarray]:
        """Make one call for each probe in turn, and return each rank's norm for each. NaN stands for no number."""

    def variants(self) -> Sequence[Variant]:
        """Return a variant for each thing that is unusual about the call, and that this source can change."""
