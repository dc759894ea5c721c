"""The choices on which right trainers differ. A trainer declares its own, and is held to them."""

import dataclasses
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from clipcheck.core.literals import CheckedLiterals

LossMean = Literal["tokens", "microbatches", "global-microbatches", "ranks"]
LOSS_MEANS: tuple[LossMean, ...] = get_args(LossMean)


@dataclass(frozen=True)
class Policies(CheckedLiterals):
    """The attributes of `clipcheck.Trainer` that have these names. A clip function has the defaults."""

    on_nonfinite: Literal["skip", "apply", "raise", None] = None
    loss_mean: LossMean = "tokens"
    loss_scale_schedule: Literal["grad-scaler", "own"] = "grad-scaler"
    own_optimizer: Literal[False, True] = False

    def declared(self) -> dict[str, str]:
        """Return those that are not the default, each as it is written in Python."""
        fields = dataclasses.fields(self)
        return {f.name: repr(getattr(self, f.name)) for f in fields if getattr(self, f.name) != f.default}


def token_weights(mean: LossMean, tokens: np.ndarray) -> np.ndarray:
    """Return what one token weighs in each microbatch, where a mean over all tokens gives each 1.

    `tokens` has a row of counts for each data-parallel rank. A part with no tokens still counts as one of the parts.
    """
    if mean == "tokens":
        return np.ones(tokens.shape)
    added_over = {"microbatches": (), "global-microbatches": (0,), "ranks": (1,)}[mean]
    parts = tokens.sum(axis=added_over, keepdims=True)
    return np.broadcast_to(tokens.sum() / parts.size / np.maximum(parts, 1), tokens.shape)
