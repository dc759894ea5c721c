"""What a job's steps together show of its clip: whether it has acted, and to which norm it brings the gradients.

A clip that only ever multiplies by 1 has not been judged, and nor has one whose arguments and result are unknown.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clipcheck.core.recording_format import NORMS
from clipcheck.judge.joining.by_hand import SUM_RTOL
from clipcheck.judge.joining.clippings import EPSILON, Clipping, norm_of_powers
from clipcheck.judge.step_checks import CheckedStep


class ClippedNorm(NamedTuple):
    """The norm of some gradients once a clip has scaled them down. Unlike the coefficient, it ignores their noise."""

    values: dict[float, float]
    """By the type of norm. It is NaN where that type was not recorded."""
    tolerance: float


class Limit(NamedTuple):
    """The norm that a clip leaves in every step in which it acts."""

    p: float
    value: float
    tolerance: float
    spread: float
    """How far its steps are apart, as a share of it. Fewer than three do not show that, and give infinity."""


def has_acted(clipping: Clipping) -> bool:
    """Return whether it scaled the gradients down, or had to, by clearly more than its rounding."""
    expected = clipping.expected
    return expected.coefficient < 1 - min(2 * expected.bounds.element(expected.dtype), 0.5)


def clipped_norm(checked: CheckedStep) -> ClippedNorm | None:
    """Return the norm of all the clipped gradients, if every clip of the step has acted."""
    clippings = checked.clippings
    if not clippings or not all(map(has_acted, clippings)) or checked.step.replicas.params.size:
        return None
    members = np.any([clipping.members for clipping in clippings], axis=0)
    values = {}
    for p in NORMS:
        powers = checked.step.consumed.param_powers(p)[members]
        values[p] = float(norm_of_powers(powers, p))
    return ClippedNorm(values, _tolerance(clippings))


def _tolerance(clippings: Sequence[Clipping]) -> float:
    expected = [clipping.expected for clipping in clippings]
    return max(SUM_RTOL, *(one.bounds.element(one.dtype) + EPSILON / one.norm for one in expected))


def _have_one_limit(clippings: Sequence[Clipping]) -> bool:
    limits = [clipping.max_norm or 0.0 for clipping in clippings]
    is_one_type = len({clipping.p for clipping in clippings}) == 1
    return is_one_type and math.isclose(min(limits), max(limits), rel_tol=_tolerance(clippings))


class ClipHistory:
    """What is known of a job's clip so far. It takes each step that made an update."""

    def __init__(self) -> None:
        self.is_seen = False
        """Whether a clip was called, or a norm of the gradients was taken by hand."""
        self.max_norms: set[float | None] = set()
        """Those that it was told. None stands for a clip whose limit is not known."""
        self.norm_types: set[float] = set()
        self.clip_values: set[float | None] = set()
        """The limit of a clip by value in each step. None stands for a step with any other clip."""
        self.returns_norm = False
        self.clipped_norms: list[ClippedNorm] = []
        self.largest_norm = 0.0
        self.is_read = False
        """Whether a probe has shown the max_norm of a hand-written clip, and that its norm is not a multiple."""
        self.threshold: Limit | None = None
        """What a probe has shown of its limit. That is infinity if the job has no clip."""
        self._has_acted_on: dict[bytes, bool] = {}
        """For each set of parameters that is clipped by one norm."""

    def add(self, checked: CheckedStep, clipped: ClippedNorm | None) -> None:
        """Take one more step, with its `clipped_norm`."""
        step = checked.step
        self.is_seen |= step.has_clip
        self.clip_values.add(step.clip_value)
        if math.isfinite(norm := math.hypot(*step.before.wholes.norm)):
            self.largest_norm = max(self.largest_norm, norm)
        if step.has_clip and not checked.clippings:  # as a clip by value, or of each tensor by itself
            self._note(b"", None, bool(step.scaled.angle.any() or (np.abs(step.scaled.factor - 1) > 1e-3).any()))
        for clipping in checked.clippings:
            self._note(clipping.members.tobytes(), clipping.max_norm, has_acted(clipping))
            self.returns_norm |= clipping.shows_norm
            self.norm_types |= {clipping.p} if clipping.max_norm is not None else set()
        if clipped is not None:
            self.clipped_norms.append(clipped)

    def add_probe(self, checked: CheckedStep, ordinary_norm: float) -> None:
        """Take the probe, after the other steps."""
        self.add(checked, clipped_norm(checked))
        first = next(iter(checked.clippings), None)
        if first is not None and first.max_norm is not None and _have_one_limit(checked.clippings):
            self.is_read = not first.first_call.function
            self.threshold = Limit(first.p, first.max_norm, _tolerance(checked.clippings) * self.is_read + 1e-6, 0.0)
            if self.is_read:
                self.max_norms.add(None)
        elif (
            not self.has_acted
            and not self.has_limit
            and math.hypot(*checked.step.consumed.wholes.norm) > 2 * ordinary_norm
        ):
            self.threshold = Limit(2.0, math.inf, 0.0, 0.0)

    def _note(self, members: bytes, max_norm: float | None, has_acted: bool) -> None:
        self.max_norms.add(max_norm)
        self._has_acted_on[members] = has_acted or self._has_acted_on.get(members, False)

    @property
    def clip_value(self) -> float | None:
        """The limit on each element, if that is all that it does in every step."""
        return next(iter(self.clip_values)) if len(self.clip_values) == 1 else None

    @property
    def has_limit(self) -> bool:
        """Whether some clip was told a max_norm."""
        return bool(self.max_norms - {None})

    @property
    def has_acted(self) -> bool:
        """Whether some step changed the gradients and, where limits are known, each parameter's clip has acted."""
        if None in self.max_norms or not self.max_norms:
            return any(self._has_acted_on.values())
        clipped, given = np.False_, np.False_
        for members, has_acted in self._has_acted_on.items():
            given = given | np.frombuffer(members, bool)
            clipped = clipped | (np.frombuffer(members, bool) & has_acted)
        return bool(np.array_equal(clipped, given))

    @property
    def limit(self) -> Limit | None:
        """Its limit. One step shows one only if that is a round number, and an adaptive clip has none."""
        if not self.clipped_norms:
            return None
        tolerance = max(clipped.tolerance for clipped in self.clipped_norms)
        for p in NORMS:
            values = [clipped.values[p] for clipped in self.clipped_norms]
            value = float(np.median(values))
            spread = float(np.ptp(values if len(values) > 1 else [value, float(f"{value:.2g}")]))
            if spread <= 2 * tolerance * value and value > 0:
                return Limit(p, value, tolerance, spread / value if len(values) > 2 else math.inf)
        return None
