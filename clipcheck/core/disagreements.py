"""Ranks of an audited job that should hold the same gradient, and do not."""

import enum
from typing import NamedTuple

from clipcheck.core.param_layout import ParamLayout


class Difference(enum.Enum):
    """The ways in which ranks can disagree on a parameter."""

    HELD = enum.auto()
    SHAPE = enum.auto()
    GRADIENT = enum.auto()
    """Only one of them has a gradient."""
    VALUES = enum.auto()


class Disagreement(NamedTuple):
    """Two ranks that should hold the same part of a gradient, and do not."""

    param: ParamLayout
    ranks: tuple[int, int]
    difference: Difference
