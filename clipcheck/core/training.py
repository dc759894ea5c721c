"""The records of a training run, on ranks and on one device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from clipcheck.core.expected import ClipArguments
from clipcheck.core.observation import RankCapture
from clipcheck.core.policies import Policies
from clipcheck.core.shards import Shard

Arrays = Mapping[str, np.ndarray]
"""Whole tensors in float64, by parameter name."""


class ObservedStep(NamedTuple):
    """One step on all ranks."""

    captures: Sequence[RankCapture]
    weights: Sequence[Shard]
    """Every rank's weights after the update."""
    loss: float
    loss_scales: Sequence[float | None]
    """Each rank's scale for the next step."""


class ReferenceStep(NamedTuple):
    """One step on one device. A step whose norm is not finite has no gradients, and is skipped."""

    gradients: Arrays
    norm: float
    coefficient: float
    loss: float
    weights: Arrays
    loss_scale: float | None


@dataclass(frozen=True)
class ReferenceRun:
    """The same training on one device, in two precisions. Their difference is the measure of rounding."""

    arguments: ClipArguments
    dtype: str
    """Of the computation."""
    weight_dtype: str
    """Of the weights and the synchronised gradients."""
    initial: Arrays
    exact: Sequence[ReferenceStep]
    """In float64."""
    rounded: Sequence[ReferenceStep]
    """In `dtype`, or in fp32 if that is fp64."""
    sgd_rate: float | None = None
    """The learning rate, if the optimizer is plain SGD. Hidden gradients can then be read off the update."""
    sums_exactly: bool = False
    """Whether the data was chosen so that no sum rounds, in any order."""
    reduce_dtypes: Mapping[str, str] = field(default_factory=dict)
    """The parameters whose gradients are reduced in a narrower dtype than `dtype`, each with that dtype."""
    policies: Policies = field(default_factory=Policies)
    initial_loss_scale: float | None = None

    @property
    def trained(self) -> set[str]:
        """The parameters that have a gradient in some step."""
        return {name for step in self.exact for name in step.gradients}

    def weights_before(self, step: int) -> Arrays:
        """Return the weights with which a step begins."""
        return self.exact[step - 1].weights if step else self.initial


class Contribution(NamedTuple):
    """What one microbatch of one rank adds to a step's gradients, under a mean over all tokens."""

    rank: int
    microbatch: int
    tokens: int
    gradients: Arrays
    data_rank: int
    """Ranks that hold stretches of the same sequences share this."""
