"""What is worth changing in a clip, though it fails no check. Only `reports.advice_text` words it."""

import enum
from typing import NamedTuple


class AdviceKind(enum.StrEnum):
    """The kinds of advice, by the names that results give them."""

    SPLIT_DEPENDENT_NORM = "split-dependent-norm"
    GATHERS_GRADIENTS = "gathers-gradients"
    COLLECTIVES_GROW = "collectives-grow"
    GROUP_IN_EACH_CALL = "group-in-each-call"
    NONFINITE_APPLIED = "nonfinite-applied"


class Measurement(NamedTuple):
    """A figure, and the size of the input that it was measured on."""

    value: float
    """The norm, or a number of elements sent, collectives, new groups or non-finite weights."""
    size: int = 0
    """The number of gradient elements or of tensors that the rank held, where the figure depends on it."""


class Advice(NamedTuple):
    """One piece of advice, with the two calls that show it."""

    kind: AdviceKind
    first: Measurement
    second: Measurement
    rank: int = 0
    dtype: str = ""
