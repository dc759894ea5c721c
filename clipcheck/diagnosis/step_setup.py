"""What the diagnosis of a training step is told beside the run, and the fits that its parts share."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from clipcheck.core.causes import Cause
from clipcheck.core.training import Arrays, Contribution, ReferenceRun
from clipcheck.core.verdict import Verdict
from clipcheck.diagnosis.gradients import EXPLAINS
from clipcheck.judge.differences import length
from clipcheck.judge.tensors import Compared
from clipcheck.judge.training import JudgedRun

_TOLERANCES = {"fp64": 1e-9, "fp32": 1e-4, "fp16": 5e-2, "bf16": 5e-2}
"""How closely a fit must match the gradients, by the dtype of the computation."""
_READ_OFF = {"fp64": 1e-9, "fp32": 2e-3}
"""The same for gradients that are read off an update, by the dtype of the weights into which it was rounded."""


class StepSetup(NamedTuple):
    """How a run was set up, and the further evidence that can be had on request."""

    axes: Mapping[str, int]
    """The layout's, without pp."""
    microbatches: Sequence[int]
    """How many each step has."""
    contributions: Callable[[int, Arrays], Sequence[Contribution]]
    """Returns those of a step that begins with the given weights."""
    on_planted: Callable[[], tuple[Verdict, Sequence[Cause]] | None]
    """Runs the same clip on planted gradients. It returns None if that cannot be done."""
    with_threshold: Callable[[float, int], JudgedRun | None]
    """Trains again with another max_norm, for at most so many steps. It returns None if the ranks fail."""
    groups: int = 1
    """How many groups of parameters the optimizer has."""


def tolerance_of(run: ReferenceRun, is_read_off: bool = False) -> float:
    """Return how closely a fit must match in this run."""
    computed = _TOLERANCES[run.weight_dtype if run.sums_exactly else run.dtype]
    return max(computed, _READ_OFF[run.weight_dtype]) if is_read_off else computed


def joined(pairs: Sequence[Compared]) -> tuple[np.ndarray, np.ndarray]:
    """Return all the values that were seen as one vector, and those that were expected as another."""
    got, expected = np.concatenate([np.zeros((2, 0)), *([shard.values, right] for shard, right in pairs)], axis=1)
    return got, expected


def explains(got: np.ndarray, fitted: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Return whether a fit matches what was seen, and does so far better than the right values do."""
    with np.errstate(invalid="ignore", over="ignore"):
        left = length(got - fitted)
        return math.isfinite(left) and left <= min(tolerance * length(got), EXPLAINS * length(got - expected))


def loss_scales(trial: JudgedRun, number: int) -> tuple[float, float]:
    """Return the loss scale that the ranks used in a step, and the one that followed. Both are 1 if there is none."""
    if trial.reference.initial_loss_scale is None:
        return 1.0, 1.0
    scales = [trial.reference.initial_loss_scale, *(step.loss_scales[0] or math.nan for step in trial.history)]
    return scales[number], scales[number + 1]
