"""Trains a linear model with SGD in NumPy, on one device and as four ranks would, with pluggable faults."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from clipcheck.core import reference
from clipcheck.core.expected import ClipArguments
from clipcheck.core.floats import round_to
from clipcheck.core.geometry import shard, window
from clipcheck.core.observation import RankCapture, Reading
from clipcheck.core.training import Contribution, ObservedStep, ReferenceRun, ReferenceStep
from tests.numpy_ranks.numpy_prober import EPS, Clip, Job, capture, lay_out, shards_by_rank

GRID = (("ddp", 2), ("fsdp", 2))
RANKS, MICROBATCHES, STEPS, RATE, MAX_NORM = 4, 3, 3, 0.5, 0.4
PARAMS = (
    lay_out(GRID, "weight", (6, 7), fsdp=shard(0)),
    lay_out(GRID, "bias", (6,), fsdp=shard(0)),
    lay_out(GRID, "frozen", (6,)),
)
TRAINED = ("weight", "bias")
INITIAL = {param.name: round_to(np.random.default_rng(0).normal(size=param.shape), "fp32") for param in PARAMS}


@functools.cache
def batch(step, rank, microbatch):
    """Return inputs and targets. The number of tokens differs between ranks and microbatches."""
    random, tokens = np.random.default_rng([step, rank, microbatch]), 2 + rank + microbatch
    return round_to(random.normal(size=(tokens, 7)), "fp32"), round_to(random.normal(size=(tokens, 6)), "fp32")


def backward(weights, step, dtype):
    """Return the mean loss over all tokens, and what each microbatch of each rank adds to its gradients."""
    batches = {(rank, index): batch(step, rank, index) for rank in range(RANKS) for index in range(MICROBATCHES)}
    total, loss, parts = sum(len(inputs) for inputs, _ in batches.values()), 0.0, []
    for (rank, index), (inputs, targets) in batches.items():
        miss = round_to(inputs @ weights["weight"].T + weights["bias"] + weights["frozen"] - targets, dtype)
        loss += float((miss**2).sum()) / 2 / total
        gradients = {"weight": miss.T @ inputs / total, "bias": miss.sum(0) / total, "frozen": miss.sum(0) / total}
        parts.append(
            Contribution(rank, index, len(inputs), {n: round_to(g, dtype) for n, g in gradients.items()}, rank)
        )
    return loss, parts


def _on_one_device(dtype, max_norm):
    weights, steps = INITIAL, []
    for step in range(STEPS):
        loss, parts = backward(weights, step, dtype)
        gradients = {name: round_to(sum(part.gradients[name] for part in parts), dtype) for name in TRAINED}
        norm = reference.norm(np.concatenate([values.ravel() for values in gradients.values()]), 2.0)
        coefficient = reference.coefficient(norm, max_norm, EPS)
        weights = {n: round_to(w - RATE * coefficient * gradients.get(n, 0), dtype) for n, w in weights.items()}
        steps.append(ReferenceStep(gradients, norm, coefficient, loss, weights, None))
    return steps


def reference_run(max_norm=MAX_NORM):
    exact, rounded = _on_one_device("fp64", max_norm), _on_one_device("fp32", max_norm)
    return ReferenceRun(ClipArguments(2.0, max_norm, EPS), "fp32", "fp32", INITIAL, exact, rounded, RATE)


RUN = reference_run()


def _local(wholes):
    """From a whole tensor for each parameter and rank, return each rank's own part."""
    return {
        param.name: {
            rank: round_to(wholes(param.name, rank)[window(part.box)].ravel(), "fp32")
            for rank, part in param.parts.items()
        }
        for param in PARAMS
    }


@dataclass(frozen=True)
class Trainer:
    """By default it trains rightly, and shows its gradients."""

    clip: Clip = field(default_factory=Clip)
    weigh: Callable = lambda name, rank, part: 1
    """How often a contribution counts in a rank's gradient."""
    trained: tuple = TRAINED
    clears: bool = True
    clips_early: bool = False
    rate: float = RATE
    shows_gradients: bool = True
    loss_scales: tuple = (None,) * RANKS

    def history(self, max_norm=MAX_NORM):
        """Return what the ranks record of each step."""
        weights, left_over, steps = _local(lambda name, rank: INITIAL[name]), None, []
        for step in range(STEPS):
            loss, parts = backward(_gathered(weights), step, "fp32")
            job = Job(PARAMS, self._synced(parts, left_over), 2.0, max_norm)
            captures = self._clip_early(job, parts) if self.clips_early else capture(self.clip, job)
            if not self.shows_gradients:
                captures = [RankCapture(each.reading) for each in captures]
            left_over = None if self.clears else job.grads
            weights = {
                name: {r: round_to(w - self.rate * job.grads.get(name, {}).get(r, 0), "fp32") for r, w in own.items()}
                for name, own in weights.items()
            }
            shards = [each for own in shards_by_rank(Job(PARAMS, weights, 2.0, MAX_NORM)) for each in own]
            steps.append(ObservedStep(captures, shards, loss, self.loss_scales))
        return steps

    def _synced(self, parts, left_over=None, factors=(1,) * RANKS):
        def whole(name, rank):
            return sum(factors[p.rank] * self.weigh(name, rank, p) * p.gradients[name] for p in parts)

        grads = {name: own for name, own in _local(whole).items() if name in self.trained}
        if left_over:
            grads = {name: {r: g + left_over[name][r] for r, g in own.items()} for name, own in grads.items()}
        return grads

    def _clip_early(self, job, parts):
        norms = [
            RANKS * math.hypot(*(np.linalg.norm(sum(p.gradients[n] for p in parts if p.rank == rank)) for n in TRAINED))
            for rank in range(RANKS)
        ]
        job.grads = self._synced(parts, factors=[reference.coefficient(norm, job.max_norm, EPS) for norm in norms])
        return [RankCapture(Reading(norm, norm)) for norm in norms]


def _gathered(weights):
    wholes = {param.name: np.zeros(param.shape) for param in PARAMS}
    for param in PARAMS:
        for rank, part in param.parts.items():
            wholes[param.name][window(part.box)] = weights[param.name][rank].reshape(part.shape)
    return wholes
