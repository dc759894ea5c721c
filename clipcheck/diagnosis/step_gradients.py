"""The evidence on wrong gradients that only a trained case has: their elements, and those of each microbatch."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from clipcheck.core import evidence as ev
from clipcheck.core import reference
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.policies import LOSS_MEANS, token_weights
from clipcheck.core.precision import Precision
from clipcheck.core.shards import Shard
from clipcheck.core.training import Arrays, Contribution
from clipcheck.diagnosis.factors import axis_divisors, matching_divisors, off_by
from clipcheck.diagnosis.gradients import EXPLAINS, WithEarlier, WrongGradients, diagnose_gradients, never_summed
from clipcheck.diagnosis.step_setup import StepSetup, explains, joined, loss_scales, tolerance_of
from clipcheck.judge.differences import Differences, PieceDifference, length
from clipcheck.judge.reference import TensorComparison, Tolerance
from clipcheck.judge.replicas import unequal_axes
from clipcheck.judge.tensors import piece_differences, with_expected
from clipcheck.judge.training import JudgedRun


class GradientSearch:
    """Explains one step's gradients, which a trainer showed or which were read off an unclipped update."""

    def __init__(self, trial: JudgedRun, number: int, shards: Sequence[Shard], setup: StepSetup) -> None:
        self.trial, self.run, self.number, self.shards, self.setup = trial, trial.reference, number, shards, setup
        self.step, self.expected = trial.steps[number], trial.reference.exact[number].gradients
        self.tolerance = tolerance_of(self.run, is_read_off=shards is self.step.update)

    def cause(self) -> Cause | None:
        """Return the first cause, or None if none fits. A stray or a lost gradient stands whatever else differs."""
        causes = diagnose_gradients(self._evidence())
        by_kind = {cause.kind: cause for cause in causes}
        if stray := by_kind.get(CauseKind.STRAY_GRADIENT):
            shards = [shard for shard in self.shards if shard.param in stray.parameters and shard.values.any()]
            return dataclasses.replace(stray, ranks=_ranks(shards))
        if CauseKind.UNEXPLAINED in by_kind:
            return by_kind.get(CauseKind.LOST_GRADIENT)
        return next(iter(causes), None)

    def _evidence(self) -> WrongGradients:
        """A gradient that either side lacks counts as zeros. Every replica counts, so that all must fit a cause."""
        strays = sorted({shard.param for shard in self.shards if shard.values.any()} - self.expected.keys())
        right = {**self.expected, **{name: np.zeros_like(self.run.initial[name]) for name in strays}}
        names, pieces = list(right), piece_differences(with_expected(self.shards, right), self.run.weight_dtype)
        for name in right.keys() - {piece.param for piece in pieces}:
            pieces.append(PieceDifference.of_zeros(name, length(right[name])))
        differences = Differences.of_pieces(names, pieces)
        comparison = TensorComparison(names, np.array([right[name].size for name in names]), differences, Tolerance())

        failed = [name for name in self.step.verdict.wrong if name in self.expected] or list(self.expected)
        is_stray, has_failed = np.isin(names, strays), np.isin(names, failed) & (differences.distance > 0)
        with np.errstate(all="ignore"):
            error = np.divide(
                length(differences.distance[has_failed]),
                length((differences.norm_ratio * differences.reference_norm)[has_failed]),
            )
        if strays and not self.step.verdict.wrong:  # the judge has looked no further
            has_failed &= differences.error > self.tolerance
        return WrongGradients(
            comparison,
            is_wrong=has_failed | is_stray | (differences.norm_ratio == 0),
            is_stray=is_stray,
            is_telling=~comparison.is_noise,
            is_placed=np.ones(len(names), bool),
            max_angle=np.full(len(names), np.fmin(self.tolerance, EXPLAINS * error if error else self.tolerance)),
            factor_rtol=np.full(len(names), self.tolerance),
            divisors=self._divisors(),
            params=self.step.observation.params,
            step=self.number,
            earlier=self._with_earlier(right),
            explain_angles=self._explain_angles,
        )

    def _with_earlier(self, right: Arrays) -> list[list[WithEarlier]]:
        """The step before leaves its gradients clipped or, in a buffer that is not cleared, as they were before."""
        earlier = self.run.exact[self.number - 1]
        if not self.number or not earlier.gradients:
            return []
        rows = []
        for name, values in right.items():
            shards = [shard for shard in self.shards if shard.param == name]
            seen, expected = joined(with_expected(shards, {name: values}))
            _, left_over = joined(with_expected(shards, {name: earlier.gradients.get(name, np.zeros_like(values))}))
            rows.append(WithEarlier(seen, expected, left_over))
        return [[row._replace(earlier=earlier.coefficient * row.earlier) for row in rows], rows]

    def _divisors(self) -> list[ev.Divisor]:
        """Return the numbers that could give a factor. After right steps, only what has changed can."""
        used, following = loss_scales(self.trial, self.number)
        counts = self.setup.microbatches
        if not self.number:
            return [
                *axis_divisors(self.setup.axes),
                ev.Divisor("microbatches", counts[0]),
                ev.Divisor("loss-scale", used),
            ]
        earlier, _ = loss_scales(self.trial, self.number - 1)
        return [
            ev.Divisor("scale-change", _larger_over_smaller(used, following)),
            ev.Divisor("earlier-scale-change", _larger_over_smaller(used, earlier)),
            ev.Divisor("short-window", max(counts) / counts[self.number]),
        ]

    def all_off_by(self, factor: float) -> Cause:
        """Return the cause of one factor on every gradient."""
        evidence = ev.OffBy(True, matching_divisors(factor, self._divisors(), self.tolerance), step=self.number)
        return off_by(list(self.expected), factor, evidence, self.step.observation.params)

    def _explain_angles(self, gradients: WrongGradients, mask: np.ndarray) -> list[Cause]:
        names = gradients.comparison.names_of(mask)
        if broken := [shard for shard in self.shards if shard.param in names and not np.isfinite(shard.values).all()]:
            return self._overflow(names, broken)
        if unsummed := self._unequal_replicas(names):
            return unsummed
        cause = self._mixed_shards(names) or self._reweighted()
        return [cause] if cause else []

    def _overflow(self, wrong: Sequence[str], broken: Sequence[Shard]) -> list[Cause]:
        if not self.run.reduce_dtypes:
            return []
        names = tuple(name for name in wrong if any(shard.param == name for shard in broken))
        dtype = self.run.reduce_dtypes.get(names[0], self.run.dtype)
        return [Cause(CauseKind.REDUCTION_OVERFLOW, names, dtype=dtype, ranks=_ranks(broken))]

    def _unequal_replicas(self, names: Sequence[str]) -> list[Cause]:
        params, rtol = {param.name: param for param in self.step.observation.params}, Precision(self.run.dtype).rtol
        replica_sets: dict[tuple[str, object], list[Shard]] = {}
        for shard in self.shards:
            if shard.param in names:
                replica_sets.setdefault((shard.param, shard.part.box), []).append(shard)
        axes_by_name: dict[str, dict[str, None]] = {}
        for (name, _), shards in replica_sets.items():
            ranks, values = np.array([shard.ranks[0] for shard in shards]), np.array([shard.values for shard in shards])
            allowed = np.full(len(shards), rtol * max(map(length, values)))
            for axis in unequal_axes(
                params[name].axes, params[name].ranks, ranks, np.zeros(len(shards)), values, allowed
            ):
                axes_by_name.setdefault(name, {})[axis] = None
        return never_summed(
            {name: list(axes_by_name[name]) for name in names if name in axes_by_name}, list(params.values())
        )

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

    def own_norms(self) -> Cause | None:
        """Return a cause if each rank returns the norm of what its own tokens give, so that nothing was summed."""
        norms = [reading.norm for reading in self.step.observation.readings]
        axes = [axis for axis, size in self.setup.axes.items() if size > 1]
        if len(axes) != 1 or axes == ["tp"] or len(set(norms)) != len(norms) or self.setup.axes[axes[0]] != len(norms):
            return None
        parts = self.setup.contributions(self.number, self.run.weights_before(self.number))
        for rank, norm in enumerate(norms):
            of_rank = sum(
                np.concatenate([g.ravel() for g in part.gradients.values()]) for part in parts if part.rank == rank
            )
            expected = len(norms) * reference.norm(np.asarray(of_rank), self.run.arguments.p)
            if not math.isclose(norm or 0, expected, rel_tol=self.tolerance / 4):
                return None
        return never_summed(dict.fromkeys(self.expected, axes), self.step.observation.params)[0]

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
        weight_of = {id(part): float(weight) for part, weight in zip(parts, weights, strict=True)}
        return [(part, weight_of.get(id(part), math.nan)) for part in everything]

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
