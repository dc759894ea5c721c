"""Judges training steps against one device's: `synced`, `trajectory`, and the clip within each step.

One device runs twice: in float64, and in the case's own precision. A right result may be 12 times as far from float64
as the second run, or 12 roundings if that is more. For an fp64 case, the error in fp32 is scaled by 2^-29. The norm's
bound is 12 times the p-norm of one device's gradient error, plus the clip's own bound. Each step adds the coefficient's
bound, since a right clip may move the weights by that much.

The clip is judged on the gradients that it was really given, so a fault before it is not charged to it. Once the
weights have gone astray, only `trajectory` is judged. Nothing is judged after a non-finite step that is not skipped.
"""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from clipcheck.core import bounds, reference
from clipcheck.core.expected import Expected, WholeGradient, expect
from clipcheck.core.floats import FORMATS
from clipcheck.core.observation import Observation, assemble
from clipcheck.core.outcome import WholeFigures
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.precision import allowance
from clipcheck.core.shards import Shard
from clipcheck.core.training import Arrays, ObservedStep, ReferenceRun
from clipcheck.core.verdict import OUTSIDE, Check, CheckName, Verdict
from clipcheck.judge import skipping
from clipcheck.judge.calls import judge_call
from clipcheck.judge.differences import length
from clipcheck.judge.gradients import check_replicas
from clipcheck.judge.norms import check_norms, compare
from clipcheck.judge.skipping import Response
from clipcheck.judge.tensors import compare_tensors
from clipcheck.judge.wholes import common_coefficient, summarise


class Course(enum.StrEnum):
    """The parts of `trajectory`, each with the words that begin its message."""

    WEIGHTS = "the update to "
    LOSS = "the loss: "
    NORM = "the norm: "
    LOSS_SCALE = "the loss scale: "
    OVERFLOW = "the overflow: "


class JudgedStep(NamedTuple):
    """The verdict on one step, and what it rests on."""

    number: int
    """Counted from 0."""
    verdict: Verdict
    observation: Observation
    """If the clip was seen, it is set against the gradients that it was given. Otherwise against one device's."""
    against_one_device: Mapping[CheckName, Check]
    """The norm, logged norm, coefficient and gradients, each beside the single device's."""
    update: Sequence[Shard] | None
    """The gradients that SGD must have been given, if they were hidden."""
    course: Mapping[Course, Check] = {}
    """The parts of `trajectory`, whose result is the worst of them."""
    response: Response | None = None
    """What the ranks did, if the gradients were not finite."""

    @property
    def is_update_wrong(self) -> bool:
        """Whether the clipped gradients, or the weights after the step, differ from one device's."""
        checks = (self.against_one_device.get(CheckName.GRADS), self.course.get(Course.WEIGHTS))
        return any(check is not None and check.grade == OUTSIDE for check in checks)


class JudgedRun(NamedTuple):
    """A training on one device and on ranks, with the verdict on each step that could be judged."""

    reference: ReferenceRun
    history: Sequence[ObservedStep]
    steps: Sequence[JudgedStep]

    @property
    def first_failure(self) -> JudgedStep | None:
        """The first step that fails, if one does."""
        return next((step for step in self.steps if step.verdict.failed()), None)


def judge_run(run: ReferenceRun, params: Sequence[ParamLayout], history: Sequence[ObservedStep]) -> list[JudgedStep]:
    """Judge each step. Once the weights have gone astray, nothing else can match, and only they are checked.

    One device skips a non-finite step. If the ranks do anything else, that step is the last to be judged.
    """
    steps: list[JudgedStep] = []
    for number in range(min(len(history), len(run.exact))):
        step = _StepJudge(run, params, history, number).judge()
        if any(CheckName.TRAJECTORY in earlier.verdict.failed() for earlier in steps):
            kept = {name: check for name, check in step.verdict.checks.items() if name == "trajectory"}
            step = step._replace(verdict=dataclasses.replace(step.verdict, checks=kept))
        steps.append(step)
        if step.response not in (None, Response.SKIP):
            break
    return steps


def whole_figures(run: ReferenceRun, params: Sequence[ParamLayout], history: Sequence[ObservedStep]) -> WholeFigures:
    """Return the figures by which the first step is compared with that of other layouts."""
    return _StepJudge(run, params, history, 0).whole_figures()


def _flat(arrays: Arrays) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(values.ravel() for values in arrays.values())])


class _StepJudge:
    def __init__(
        self, run: ReferenceRun, params: Sequence[ParamLayout], history: Sequence[ObservedStep], number: int
    ) -> None:
        self.run, self.params, self.number = run, params, number
        self.history, self.seen = history, history[number]
        self.previous = skipping.previous_weights(run, history, number)
        self.exact, self.rounded = run.exact[number], run.rounded[number]
        self.expected = self._expect(self.exact.gradients)
        # The clip may be off by its own bound at each step, which moves the weights and all that follows.
        self.drift = number * self.expected.bounds.coefficient

    def judge(self) -> JudgedStep:
        observation = assemble(self.expected, self.params, self.seen.captures, shows_copies=True)
        if not self.exact.gradients:
            return self._nonfinite(observation)
        if raised := [reading.raised for reading in observation.readings if reading.raised]:
            check = Check(OUTSIDE, message=f"after it had skipped a non-finite step, it raised {raised[0]}")
            return JudgedStep(self.number, Verdict({CheckName.NONFINITE: check}), observation, {}, None)

        wide = dataclasses.replace(self.expected, bounds=bounds.Bounds(self._norm_bound(), self._norm_bound()))
        observation = dataclasses.replace(observation, expected=wide)
        before, after = observation.before, observation.after
        hides_norm = all(reading.returned_none for reading in observation.readings)
        versus = {} if hides_norm else check_norms(observation)
        update = self._read_off_update() if before is None or after is None else None
        clipped = self._clipped(after, update)

        verdicts = [] if before is None else [self._synced(before)]
        if before is not None and after is not None:
            observation = dataclasses.replace(observation, expected=self._expect_of_given(before))
            # Where copies already differ there is no logical gradient, and so nothing is expected of the clip.
            if not verdicts[0].failed() or check_replicas((shard, shard.values) for shard in before).grade != OUTSIDE:
                verdicts.append(judge_call(observation))
            if applied := list(verdicts[-1].coefficients.values()):
                bound = wide.bounds.element(wide.dtype)
                versus[CheckName.COEFFICIENT] = compare(applied, self.exact.coefficient, bound, wide.dtype)
        else:
            verdicts += [Verdict(dict(versus)), clipped]
        trajectory, course = self._trajectory({Course.NORM: versus.get(CheckName.NORM, Check())})
        verdicts.append(trajectory)

        checks = {name: check for verdict in verdicts for name, check in verdict.checks.items()}
        coefficients = {rank: factor for verdict in verdicts for rank, factor in verdict.coefficients.items()}
        shown = next((verdict for verdict in verdicts if verdict.wrong), verdicts[0])
        verdict = Verdict(checks, coefficients, shown.params, shown.wrong)
        return JudgedStep(self.number, verdict, observation, {**versus, **clipped.checks}, update, course)

    def whole_figures(self) -> WholeFigures:
        if not self.exact.gradients:
            return WholeFigures()
        call = assemble(self.expected, self.params, self.seen.captures, shows_copies=True)
        before, after = [], []
        if call.before is not None:
            allowed = {name: self._allowed(name) for name in self.exact.gradients}
            before = summarise(call.before, self.exact.gradients, allowed, self._synced(call.before))
        is_shown = call.after is not None
        if (shards := call.after if is_shown else self._read_off_update()) is not None:
            wholes, allowed = self._expected_after(is_shown)
            verdict = self._compare(CheckName.GRADS, shards, wholes, allowed)
            after = summarise(shards, wholes, allowed, verdict, has_bits=is_shown)
        return WholeFigures(before, after, common_coefficient(call))

    def _nonfinite(self, observation: Observation) -> JudgedStep:
        expected = dataclasses.replace(observation.expected, norm=self.exact.norm)
        observation = dataclasses.replace(observation, expected=expected)
        did = skipping.response(self.seen, self.previous)
        moved = skipping.ranks_that_moved(self.seen.weights, self.previous)
        check = skipping.check_response(self.run, observation, did, moved)
        if self.run.initial_loss_scale:
            verdict, course = self._trajectory({Course.OVERFLOW: check})
        elif did is Response.SKIP:
            verdict, course = self._trajectory({})
            verdict = dataclasses.replace(verdict, checks={CheckName.NONFINITE: check, **verdict.checks})
        else:
            verdict, course = Verdict({CheckName.NONFINITE: check}), {}
        return JudgedStep(self.number, verdict, observation, {}, None, course, did)

    def _expect(self, gradients: Arrays) -> Expected:
        wholes = [WholeGradient(values, self.run.weight_dtype) for values in gradients.values()]
        return expect(wholes, self.run.arguments, len(self.seen.captures))

    def _expect_of_given(self, before: Sequence[Shard]) -> Expected:
        """The clip is judged on the gradients that it was given, so that a fault before it is not its fault."""
        wholes = {name: np.zeros_like(values) for name, values in self.exact.gradients.items()}
        for shard in before:
            if shard.param in wholes:
                wholes[shard.param][shard.window] = shard.values.reshape(shard.part.shape)
        return self._expect(wholes)

    def _allowed(self, name: str) -> float:
        """Return how far one gradient may be from one device's before clipping, in the 2-norm."""
        if self.run.sums_exactly:
            return 0.0
        exact = self.exact.gradients[name]
        dtype = self.run.reduce_dtypes.get(name, self.run.dtype)
        rounding = allowance(length(self.rounded.gradients[name] - exact), length(exact), dtype)
        return rounding + self.drift * length(exact)

    def _norm_bound(self) -> float:
        """Two norms differ by no more than the norm of the difference."""
        if not self.exact.norm:
            return 0.0
        error = reference.norm(_flat(self.rounded.gradients) - _flat(self.exact.gradients), self.expected.p)
        dtype = self.run.weight_dtype if self.run.sums_exactly else self.run.dtype
        return allowance(error / self.exact.norm, 1.0, dtype) + self.expected.bounds.norm + self.drift

    def _compare(
        self, check: CheckName, shards: Sequence[Shard], wholes: Arrays, allowed: Mapping[str, float]
    ) -> Verdict:
        covered: dict[str, dict[object, int]] = {name: {} for name in wholes}
        for shard in shards:
            covered.get(shard.param, {})[shard.part.box] = shard.values.size
        for name, values in wholes.items():
            if sum(covered[name].values()) < values.size:
                return Verdict({check: Check(OUTSIDE, message=f"all or part of {name} is missing")})
        for shard in shards:
            if shard.param not in wholes and shard.values.any():
                message = f"{shard.param} has a gradient on rank {shard.ranks[0]}; on one device it has none"
                return Verdict({check: Check(OUTSIDE, message=message, ranks=shard.ranks[:1])})
        return compare_tensors(check, shards, wholes, allowed, self.run.weight_dtype)

    def _synced(self, before: Sequence[Shard]) -> Verdict:
        allowed = {name: self._allowed(name) for name in self.exact.gradients}
        return self._compare(CheckName.SYNCED, before, self.exact.gradients, allowed)

    def _clipped(self, after: Sequence[Shard] | None, update: Sequence[Shard] | None) -> Verdict:
        """Compare the clipped gradients with one device's, whether they were shown or read off the update."""
        shards = update if after is None else after
        if shards is None:
            return Verdict({})
        return self._compare(CheckName.GRADS, shards, *self._expected_after(is_shown=after is not None))

    def _expected_after(self, is_shown: bool) -> tuple[Arrays, dict[str, float]]:
        """Return one device's clipped gradients, and how far each may be from that in the 2-norm."""
        coefficient, dtype = self.exact.coefficient, self.run.weight_dtype
        slack = self._norm_bound() + self.expected.bounds.element(dtype) if coefficient < 1 else 0.0
        wholes = {name: coefficient * values for name, values in self.exact.gradients.items()}
        allowed = {name: coefficient * self._allowed(name) + slack * length(wholes[name]) for name in wholes}
        if not is_shown and self.run.sgd_rate:  # the update was rounded into the weights
            for name in allowed:
                allowed[name] += 2 * FORMATS[dtype].roundoff * length(self.exact.weights[name]) / self.run.sgd_rate
        return wholes, allowed

    def _read_off_update(self) -> list[Shard] | None:
        """Return the gradients that SGD was given, or None under another optimizer."""
        if self.run.sgd_rate is None:
            return None
        pairs = zip(self.seen.weights, self.previous, strict=True)
        with np.errstate(invalid="ignore"):
            return [dataclasses.replace(shard, values=(was - shard.values) / self.run.sgd_rate) for shard, was in pairs]

    def _initial(self, shard: Shard) -> np.ndarray:
        return shard.within(self.run.initial[shard.param]).ravel()

    def _trajectory(self, further: Mapping[Course, Check]) -> tuple[Verdict, dict[Course, Check]]:
        """Return the worst of the weights, the loss, the loss scale and any further parts, and each of them."""
        exact, dtype = self.exact, self.run.dtype
        weights = self._own_update() if self.run.policies.own_optimizer else self._moved_weights()
        loss_bound = allowance(abs(self.rounded.loss / exact.loss - 1), 1.0, dtype) + self.drift if exact.loss else 0
        course = {
            Course.WEIGHTS: weights.checks[CheckName.TRAJECTORY],
            Course.LOSS: compare([self.seen.loss], exact.loss, loss_bound, dtype),
            **further,
        }
        if exact.loss_scale is not None:
            course[Course.LOSS_SCALE] = skipping.check_loss_scale(self.run, self.history, self.number)
        what, worst = max(course.items(), key=lambda item: item[1].severity)
        worst = dataclasses.replace(worst, message=what + worst.message)
        return dataclasses.replace(weights, checks={CheckName.TRAJECTORY: worst}), course

    def _own_update(self) -> Verdict:
        """Of an unknown optimizer it is only asked that it moves what has a gradient, and that copies stay equal."""
        for shard, was in zip(self.seen.weights, self.previous, strict=True):
            gradient, has_moved = self.exact.gradients.get(shard.param), not np.array_equal(shard.values, was)
            fault = ""
            if not np.isfinite(shard.values).all():
                fault = "is not finite"
            elif not np.array_equal(shard.values, shard.within(self.exact.weights[shard.param]).ravel()):
                fault = "differs between its copies"
            elif has_moved and shard.param not in self.run.trained:
                fault = "moves it, though it is frozen"
            elif not has_moved and gradient is not None and shard.within(gradient).any():
                fault = "is missing"
            if fault:
                check = Check(OUTSIDE, message=f"{shard.param} on rank {shard.ranks[0]} {fault}", ranks=shard.ranks)
                return Verdict({CheckName.TRAJECTORY: check})
        return Verdict({CheckName.TRAJECTORY: Check()})

    def _moved_weights(self) -> Verdict:
        """Weights are compared by how far they have moved, which is where a wrong scale shows."""
        run, exact = self.run, self.exact
        # A trainer need not show frozen weights.
        names = {shard.param for shard in self.seen.weights} | run.trained
        moved = {name: exact.weights[name] - initial for name, initial in run.initial.items() if name in names}
        shards = [dataclasses.replace(shard, values=shard.values - self._initial(shard)) for shard in self.seen.weights]
        allowed, dtype = {}, run.weight_dtype if run.sums_exactly else run.dtype
        for name, step in moved.items():
            allowed[name] = allowance(length(self.rounded.weights[name] - exact.weights[name]), length(step), dtype)
            if step.any():
                allowed[name] += allowance(0.0, length(run.initial[name]), run.weight_dtype)
            allowed[name] += (self.drift + self.expected.bounds.coefficient) * length(step)
        return self._compare(CheckName.TRAJECTORY, shards, moved, allowed)
