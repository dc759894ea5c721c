"""Causes as data. reports/cause_text puts them into words."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from clipcheck.core.evidence import Evidence


class CauseKind(enum.StrEnum):
    """The names in docs/causes.md."""

    OVER_COUNTED = "over-counted"
    UNDER_COUNTED = "under-counted"
    MISCOUNTED = "miscounted"
    LEFT_OUT = "left-out"
    NEVER_REDUCED = "never-reduced"
    REDUCE_OP = "reduce-op"
    PARTIAL_NOT_SUMMED = "partial-not-summed"
    EXPONENT = "exponent"
    SIGN = "sign"
    CONSTANT = "constant"
    STALE = "stale"
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    PRECISION = "precision"
    EPSILON = "epsilon"
    THRESHOLD = "threshold"
    NOT_SCALED = "not-scaled"
    SCALED_TWICE = "scaled-twice"
    UNEVEN = "uneven"
    NONFINITE_SCALING = "nonfinite-scaling"
    SIDE_EFFECT = "side-effect"
    LOCAL_LOGGED = "local-logged"
    NO_NORM = "no-norm"
    OTHER_VALUE = "other-value"
    RANK_ROUNDING = "rank-rounding"
    UNREPEATABLE = "unrepeatable"
    NAN_LOST = "nan-lost"
    RAISES_UNEVENLY = "raises-unevenly"
    NONFINITE_IGNORED = "nonfinite-ignored"
    TRIGGER = "trigger"
    GRADIENT_FACTOR = "gradient-factor"
    NEVER_SUMMED = "never-summed"
    MISSING_COLLECTIVE = "missing-collective"
    LOSS_TERM = "loss-term"
    TRANSFORMED_EARLY = "transformed-early"
    WEIGHTS_DIFFER = "weights-differ"
    DROPOUT_DIFFERS = "dropout-differs"
    SHARDS_MIXED = "shards-mixed"
    STRAY_GRADIENT = "stray-gradient"
    LOST_GRADIENT = "lost-gradient"
    MICROBATCHES_DROPPED = "microbatches-dropped"
    TOKEN_WEIGHTING = "token-weighting"
    NOT_THE_GRADIENT = "not-the-gradient"
    REDUCTION_OVERFLOW = "reduction-overflow"
    OVERFLOW_DISAGREEMENT = "overflow-disagreement"
    NONFINITE_STEP = "nonfinite-step"
    LOSS_SCALE_SCHEDULE = "loss-scale-schedule"
    CLIPPED_EARLY = "clipped-early"
    CLIPPED_BEFORE_UNSCALE = "clipped-before-unscale"
    UNSCALED_TWICE = "unscaled-twice"
    SCALED_NORM = "scaled-norm"
    UPDATE_FACTOR = "update-factor"
    STEP_COUNT = "step-count"
    RAISES = "raises"
    DEADLOCK = "deadlock"
    STUCK = "stuck"
    CRASH = "crash"
    MISMATCHED_COLLECTIVE = "mismatched-collective"
    WRONG_DEVICE = "wrong-device"
    NON_CONTIGUOUS_COLLECTIVE = "non-contiguous-collective"
    SET_ORDER = "set-order"
    DAMAGE = "damage"
    NOT_BITWISE = "not-bitwise"
    UNEXPLAINED = "unexplained"


class Basis(enum.Enum):
    """What a cause was measured on, where that is not simply the failing call."""

    ONE_RANK = enum.auto()
    """The one-rank baseline of a parity case."""
    PLANTED = enum.auto()
    """Planted gradients, for a clip that failed in training."""
    ORDINARY_THRESHOLD = enum.auto()
    ORDINARY_SCALE = enum.auto()
    ORDINARY_DTYPE = enum.auto()
    ORDINARY_NORM = enum.auto()
    RETURNED_NORM = enum.auto()
    """The norm that the clip returned, which another cause shows to be wrong."""
    NO_NORM = enum.auto()
    """The right norm, for a clip that returned none."""
    OWN_NORMS = enum.auto()
    """The different norms by which the ranks of a recorded job clip."""
    UPDATE = enum.auto()
    """The update of a trainer that hides its gradients."""
    REFERENCE = enum.auto()
    """The reference with which a recorded job is compared."""


class SimplerCase(NamedTuple):
    """A trained case that has only some of another's features, and fails too."""

    id: str
    features: tuple[str, ...]


@dataclass(frozen=True)
class Cause:
    """One reason for a failure. A field is empty where it is not known, or does not apply."""

    kind: CauseKind
    parameters: tuple[str, ...] = ()
    placement: str = ""
    """The placement of the parameters, if they all have the same."""
    axes: tuple[str, ...] = ()
    factor: float | None = None
    """The faulty quantity as a multiple of the right one: a count, a norm, a coefficient or a gradient."""
    dtype: str = ""
    exception: str = ""
    ranks: tuple[int, ...] = ()
    evidence: Evidence | None = None
    """What was measured, where the other fields do not say it all."""
    related: "Cause | None" = None
    """A cause that the sentence cites, such as the symptom of `set-order`."""
    bases: tuple[Basis, ...] = ()
    """The outermost first."""
    simpler_case: SimplerCase | None = None
    """The case on which it was measured, if that is not the failing one."""


class Diagnosis(NamedTuple):
    """All the causes that were found for one case, the gravest first."""

    causes: tuple[Cause, ...] = ()
    error: str = ""
    """The traceback, if the search for causes itself failed. The verdict stands all the same."""
