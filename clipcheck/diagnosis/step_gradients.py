"""Finds why the gradients of a training step were wrong before the clip."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from clipcheck.core import evidence as ev
from clipcheck.core import reference
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.policies import LOSS_MEANS, token_weights
from clipcheck.core.shards import Shard
from clipcheck.core.training import Contribution
from clipcheck.diagnosis import syncing
from clipcheck.diagnosis.step_setup import StepSetup, explains, joined, loss_scales, tolerance_of
from clipcheck.judge.tensors import length, with_expected
from clipcheck.judge.training import JudgedRun

_COPIES_DIFFER = 0.05
"""Copies that are further apart than this share of their length differ by more than rounding."""


class GradientSearch:
    """Explains one step's gradients, which a trainer showed or which were read off an unclipped update."""

    def __init__(self, trial: JudgedRun, number: int, shards: Sequence[Shard], setup: StepSetup) -> None:
        self.trial, self.run, self.number, self.shards, self.setup = trial, trial.reference, number, shards, setup
        self.step, self.expected = trial.steps[number], trial.reference.exact[number].gradients
        self.tolerance = tolerance_of(self.run, is_read_off=shards is self.step.update)

    def cause(self) -> Cause | None:
        """Return the cause, or None if none fits."""
        expected, shards = self.expected, self.shards
        wrong = [name for name in self.step.verdict.wrong if name in expected] or list(expected)
        if stray := [shard for shard in shards if shard.param not in expected and shard.values.any()]:
            names = tuple(sorted({shard.param for shard in stray}))
            return self._not_cleared(self.run.initial) or Cause(CauseKind.STRAY_GRADIENT, names, ranks=_ranks(stray))
        present = {shard.param for shard in shards if shard.values.any()}
        if lost := tuple(name for name in expected if name not in present and expected[name].any()):
            return Cause(CauseKind.LOST_GRADIENT, lost)
        if broken := [shard for shard in shards if shard.param in wrong and not np.isfinite(shard.values).all()]:
            return self._overflow(wrong, broken)
        found = self._one_factor(wrong) or self._unequal_copies(wrong) or self._not_cleared(wrong)
        return found or self._mixed_shards(wrong) or self._reweighted()

    def _overflow(self, wrong: Sequence[str], broken: Sequence[Shard]) -> Cause | None:
        names = tuple(name for name in wrong if any(shard.param == name for shard in broken))
        if self.run.reduce_dtypes:
            dtype = self.run.reduce_dtypes.get(names[0], self.run.dtype)
            return Cause(CauseKind.REDUCTION_OVERFLOW, names, dtype=dtype, ranks=_ranks(broken))
        return None

    def _one_factor(self, wrong: Sequence[str]) -> Cause | None:
        pairs = with_expected(self.shards, {name: self.expected[name] for name in wrong})
        factors = syncing.common_factors(pairs, self.tolerance)
        if not factors or None in factors.values():
            return None
        names, factor = syncing.alike(factors, wrong[0], self.tolerance)
        got, right = joined([pair for pair in pairs if pair[0].param in names])
        return self.off_by(names, factor) if explains(got, factor * right, right, math.inf) else None

    def off_by(self, names: Sequence[str], factor: float) -> Cause:
        """Return the cause of gradients that are off by a factor. After right steps, only what changed can give it."""
        used, following = loss_scales(self.trial, self.number)
        counts = self.setup.microbatches
        if self.number:
            earlier, _ = loss_scales(self.trial, self.number - 1)
            divisors = [
                ev.Divisor("scale-change", _larger_over_smaller(used, following)),
                ev.Divisor("earlier-scale-change", _larger_over_smaller(used, earlier)),
                ev.Divisor("short-window", max(counts) / counts[self.number]),
            ]
        else:
            divisors = syncing.axis_divisors(self.setup.axes)
            divisors += [ev.Divisor("microbatches", counts[0]), ev.Divisor("loss-scale", used)]
        params = self.step.observation.params
        cause = syncing.off_by(names, factor, len(names) == len(self.expected), divisors, self.tolerance, params)
        assert isinstance(cause.evidence, ev.OffBy)
        return dataclasses.replace(cause, evidence=dataclasses.replace(cause.evidence, step=self.number))

    def _unequal_copies(self, names: Sequence[str]) -> Cause | None:
        params = {param.name: param for param in self.step.observation.params}
        differing: dict[str, list[str]] = {}
        for name in names:
            for one, other in itertools.combinations([shard for shard in self.shards if shard.param == name], 2):
                if one.part.box != other.part.box:
                    continue
                apart = params[name].axes_between(one.ranks[0], other.ranks[0])
                if len(apart) == 1 and length(one.values - other.values) > _COPIES_DIFFER * length(one.values):
                    differing.setdefault(apart[0], []).append(name)
        axis = next(iter(differing), None)
        return None if axis is None else syncing.never_summed(list(dict.fromkeys(differing[axis])), axis)

    def _mixed_shards(self, names: Sequence[str]) -> Cause | None:
        """Return a cause if, cut along some axis, each shard of a gradient is a multiple of the sum of all of them."""
        mixed = []
        for name in names:
            right, got = self.expected[name], np.zeros_like(self.expected[name])
            for shard in (shard for shard in self.shards if shard.param == name):
                got[shard.window] = shard.values.reshape(shard.part.shape)
            for dim, count in itertools.product(range(right.ndim), set(self.setup.axes.values()) - {1}):
                if right.shape[dim] % count == 0:
                    total = np.concatenate([np.sum(np.split(right, count, dim), axis=0)] * count, dim)
                    if total.any() and explains(got, total * (length(got) / length(total)), right, self.tolerance):
                        mixed.append(name)
        return Cause(CauseKind.SHARDS_MIXED, tuple(dict.fromkeys(mixed))) if mixed else None

    def _not_cleared(self, names: Collection[str]) -> Cause | None:
        earlier = self.run.exact[self.number - 1]
        if not self.number or not earlier.gradients:
            return None
        stale = {name: values for name, values in earlier.gradients.items() if name in names}
        if not stale:
            return None
        right = {name: self.expected.get(name, np.zeros_like(values)) for name, values in stale.items()}
        got, expected = joined(with_expected(self.shards, right))
        _, left_over = joined(with_expected(self.shards, stale))
        # A buffer that is not cleared holds them from before the clip.
        if any(explains(got, expected + c * left_over, expected, self.tolerance) for c in (earlier.coefficient, 1)):
            some = tuple(stale) if len(stale) < len(earlier.gradients) else ()
            return Cause(CauseKind.STALE, some, evidence=ev.NotCleared())
        return None

    def own_norms(self) -> Cause | None:
        """Return a cause if each rank returns the norm of what its own tokens give, so that nothing was summed."""
        norms = [reading.norm for reading in self.step.observation.readings]
        axes = [axis for axis, size in self.setup.axes.items() if size > 1]
        if len(axes) != 1 or axes == ["tp"] or len(set(norms)) != len(norms) or self.setup.axes[axes[0]] != len(norms):
            return None
        parts = self.setup.contributions(self.number, self.run.weights_before(self.number))
        for rank, norm in enumerate(norms):
            own = sum(
                np.concatenate([g.ravel() for g in part.gradients.values()]) for part in parts if part.rank == rank
            )
            expected = len(norms) * reference.norm(np.asarray(own), self.run.arguments.p)
            if not math.isclose(norm or 0, expected, rel_tol=self.tolerance / 4):
                return None
        return syncing.never_summed(list(self.expected), axes[0])

    def weights_of_parts(self) -> list[tuple[Contribution, float]]:
        """Fit the gradients as a weighted sum of those of each rank's microbatches. It is empty if that fails."""
        if self.run.sums_exactly:  # its parts are equal
            return []
        everything = self.setup.contributions(self.number, self.run.weights_before(self.number))
        parts = [part for part in everything if part.tokens]
        got, expected = joined(with_expected(self.shards, self.expected))
        held = [shard for shard in self.shards if shard.param in self.expected]
        basis = np.stack([joined(with_expected(held, part.gradients))[1] for part in parts], axis=1)
        if not np.isfinite(got).all():
            return []
        weights = np.linalg.lstsq(basis, got, rcond=None)[0]
        if not explains(got, basis @ weights, expected, self.tolerance):
            return []
        found = {id(part): float(weight) for part, weight in zip(parts, weights, strict=True)}
        return [(part, found.get(id(part), math.nan)) for part in everything]

    def _reweighted(self) -> Cause | None:
        everything = self.weights_of_parts()
        pairs = [(part, weight) for part, weight in everything if part.tokens]
        if not pairs:
            return None
        weights, slack = np.array([weight for _, weight in pairs]), max(1e-2, self.tolerance)
        kept = {part.microbatch for part, weight in pairs if abs(weight) > slack * abs(weights).max()}
        if dropped := tuple(sorted({part.microbatch for part, _ in pairs} - kept)):
            evidence = ev.Dropped(dropped, self.setup.microbatches[self.number])
            return Cause(CauseKind.MICROBATCHES_DROPPED, evidence=evidence)

        last = max((part.data_rank, part.microbatch) for part, _ in everything)
        tokens = np.zeros((last[0] + 1, last[1] + 1))
        for part, _ in everything:
            tokens[part.data_rank, part.microbatch] += part.tokens
        at = tuple(np.array([(part.data_rank, part.microbatch) for part, _ in pairs]).T)
        means = tuple(m for m in LOSS_MEANS if np.allclose(weights, token_weights(m, tokens)[at], rtol=slack, atol=0))
        declared = self.run.policies.loss_mean
        per_part = weights * [part.tokens for part, _ in pairs]
        is_by_own_tokens = len({part.tokens for part, _ in pairs}) > 1 and np.allclose(per_part, per_part[0], slack, 0)
        if declared not in means and (means or is_by_own_tokens):
            relative = weights / token_weights(declared, tokens)[at]
            weighed = ev.TokenWeights(float(relative.min()), float(relative.max()), means, declared)
            return Cause(CauseKind.TOKEN_WEIGHTING, evidence=weighed)
        by_microbatch = {part.microbatch: weight for part, weight in pairs}
        if len(by_microbatch) > 1 and np.allclose(weights, [by_microbatch[p.microbatch] for p, _ in pairs], slack, 0):
            return Cause(CauseKind.TOKEN_WEIGHTING, evidence=ev.MicrobatchWeights(tuple(by_microbatch.values())))
        return Cause(CauseKind.TOKEN_WEIGHTING, evidence=ev.PartWeights(float(weights.min()), float(weights.max())))


def _larger_over_smaller(one: float, other: float) -> float:
    return max(one, other) / min(one, other)


def _ranks(shards: Sequence[Shard]) -> tuple[int, ...]:
    return tuple(sorted({rank for shard in shards for rank in shard.ranks}))
