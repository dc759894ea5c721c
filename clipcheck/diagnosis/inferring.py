"""Infers how a clip counts each parameter from calls that cannot be made again, such as those of a recorded job.

Each hypothesis gives every group of parameters a fit, and so predicts each rank's norm in each call. Simple ones are
tried first. A cause is named only if all the simplest that fit agree on it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from clipcheck.core import reference
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import Counting, Operation, WrongFormula
from clipcheck.core.param_layout import ParamLayout, Role
from clipcheck.core.shards import root
from clipcheck.diagnosis import counting, fitting
from clipcheck.diagnosis.fitting import CountFit

_MOST_GROUPS_FOR_PAIRS = 12
_MOST_CLASSES = 12
_NEGLIGIBLE = 1e-4


class SeenCall(NamedTuple):
    """The powers by parameter and rank, and the norm that each rank came to. NaN stands for an unknown norm."""

    powers: np.ndarray
    term_powers: np.ndarray
    """The same, before Partial terms are added."""
    norms: np.ndarray


class _AlikeGroup:
    """Parameters that right code treats alike."""

    def __init__(
        self, numbers: Sequence[int], params: Sequence[ParamLayout], calls: Sequence[SeenCall], p: float
    ) -> None:
        self.numbers, self.params, self._p = list(numbers), [params[number] for number in numbers], p
        self.model = self.params[0]
        self.choices = fitting.operation_choices(self.model, p)
        share = 1.0 if math.isinf(p) else 1 / len(self.model.stages)  # a tied weight counts once in all
        self.right = CountFit(tuple(options[0] for options in self.choices), True, share, fitting.TIGHT)
        self._powers = {
            True: [fitting.joined(call.powers[self.numbers], p) for call in calls],
            False: [fitting.joined(call.term_powers[self.numbers], p) for call in calls],
        }
        self._predictions: dict[CountFit, np.ndarray] = {}

    def predict(self, fit: CountFit) -> np.ndarray:
        """Return its share of the power, by call and rank."""
        if fit not in self._predictions:
            by_call = [fit.apply(self.model, powers, self._p) for powers in self._powers[fit.summed]]
            self._predictions[fit] = np.array(by_call)
        return self._predictions[fit]

    def change(self, fit: CountFit) -> np.ndarray:
        """Return what a fit adds to its right share."""
        return self.predict(fit) - self.predict(self.right)

    def doing(self, operation: Operation, axes: Iterable[str]) -> CountFit:
        """Return the right fit, but for one operation along some axes."""
        pairs = zip(self.model.axes, self.right.operations, strict=True)
        fit = self.right._replace(operations=tuple(operation if axis in axes else right for axis, right in pairs))
        return fit._replace(factor=1.0) if "norms" in fit.operations else fit

    def usual_faults(self) -> list[CountFit]:
        """Return the fits that reduce over too few or too many axes, leave the group out, or ignore a tie."""
        both: list[list[Operation]] = [["none", fitting.right_operation(self._p)] for _ in self.choices]
        fits = [self.right._replace(operations=operations) for operations in itertools.product(*both)]
        fits += [self.doing("first", [axis]) for axis, size in self.model.grid if size > 1]
        return self._wrong([*fits, self.right._replace(factor=0.0), self.right._replace(factor=1.0)])

    def faults(self) -> list[CountFit]:
        """Return those, and the fits with another operation or factor along one axis."""
        fits = self.usual_faults()
        for (axis, size), choices in zip(self.model.grid, self.choices, strict=True):
            fits += [self.doing(operation, [axis]) for operation in choices[2:]]
            fits.append(self.right._replace(factor=1 / size))
            if self.model.roles[axis] is Role.PARTIAL:
                fits.append(self.doing(fitting.right_operation(self._p), [axis])._replace(summed=False))
        return self._wrong(fits)

    def fault(self, fit: CountFit) -> Cause | None:
        """Return what is wrong with a fit."""
        return counting.interpret(fit, self.model, self._p)

    def _wrong(self, fits: Iterable[CountFit]) -> list[CountFit]:
        return [fit for fit in dict.fromkeys(fits) if self.fault(fit)]


_Hypothesis = dict[_AlikeGroup, CountFit]
"""The groups that it leaves out are counted rightly."""


def infer_counting(
    seen: Cause,
    params: Sequence[ParamLayout],
    calls: Sequence[SeenCall],
    p: float,
    tolerance: float,
    is_scale_free: bool = False,
) -> list[Cause]:
    """Return the causes of wrong norms, or none. With `is_scale_free`, they are known only up to a common factor."""
    classes: dict[Hashable, list[int]] = {}
    for number, param in enumerate(params):
        classes.setdefault(param.group, []).append(number)
    groups = [_AlikeGroup(numbers, params, calls, p) for numbers in classes.values()]
    norms = np.array([call.norms for call in calls])
    is_known = np.isfinite(norms)

    def fits(powers: np.ndarray, within: float) -> np.ndarray:
        ratios = root(powers, p)[..., is_known] / norms[is_known]
        return np.abs(ratios / (ratios.mean(-1, keepdims=True) if is_scale_free else 1) - 1).max(-1) <= within

    def predict(hypothesis: _Hypothesis) -> np.ndarray:
        return fitting.joined([group.predict(hypothesis.get(group, group.right)) for group in groups], p)

    def agreed(hypotheses: Sequence[_Hypothesis]) -> list[Cause]:
        candidates = []
        for hypothesis in hypotheses:
            fitted = [(group.params, fit) for group, fit in hypothesis.items()]
            candidates.append(counting.miscounts(seen, fitted, params, p))
        return _agreed(candidates, is_scale_free)

    if not groups or not is_known.any() or fits(predict({}), tolerance / 2):
        return []
    levels: list[Callable[[], Iterator[_Hypothesis]]] = [lambda: _one_mistake(groups, p), lambda: _two_mistakes(groups)]
    for within, level in itertools.product((tolerance / 16, tolerance), levels):
        if matching := [hypothesis for hypothesis in level() if fits(predict(hypothesis), within)]:
            return agreed(matching)
    if is_scale_free or math.isinf(p):
        return []
    right = predict({})
    narrowed = functools.partial(_AlikeGroup, params=params, calls=calls, p=p)
    matching = list(_some_of_a_group(groups, narrowed, lambda change: fits(right + change, tolerance / 4)))
    if not matching:  # layers flag their matrices and their biases in different places
        kept = ([number for number in group.numbers if len(params[number].shape) > 1] for group in groups)
        for hypothesis in _one_mistake([narrowed(numbers) for numbers in kept if numbers], p):
            if fits(right + sum(group.change(fit) for group, fit in hypothesis.items()), tolerance / 4):
                matching.append(hypothesis)
    return agreed(matching)


def _one_mistake(groups: Sequence[_AlikeGroup], p: float) -> Iterator[_Hypothesis]:
    """Yield one wrong reduction of all the parameters, and one fault in one group or in all that can have it."""
    sizes = {axis: size for group in groups for axis, size in group.model.grid}
    operations = dict.fromkeys(operation for group in groups for choices in group.choices for operation in choices)
    for count, operation in itertools.product(range(1, len(sizes) + 1), operations):
        for axes in itertools.combinations(sizes, count):
            yield {group: group.doing(operation, axes) for group in groups}
            if operation in ("sum", "norms"):  # a mean
                factor = math.prod(sizes[axis] for axis in axes) ** (-p if operation == "norms" else -1)
                yield {group: group.doing(operation, axes)._replace(factor=factor) for group in groups}
    alike: dict[Cause | None, _Hypothesis] = {}
    for group in groups:
        for fit in group.faults():
            yield {group: fit}
            alike.setdefault(group.fault(fit), {}).setdefault(group, fit)
    yield from alike.values()


def _two_mistakes(groups: Sequence[_AlikeGroup]) -> Iterator[_Hypothesis]:
    for one, other in itertools.combinations(groups if len(groups) <= _MOST_GROUPS_FOR_PAIRS else (), 2):
        for first, second in itertools.product(one.usual_faults(), other.usual_faults()):
            yield {one: first, other: second}


def _agreed(candidates: Sequence[list[Cause]], is_scale_free: bool) -> list[Cause]:
    """Axes of one size give the same count, so candidates may differ in those. The cause then lists them all.

    Without a scale, counting every copy twice looks like counting each once, so the fewest causes are taken.
    """
    if is_scale_free:
        candidates = [causes for causes in candidates if len(causes) == min(map(len, candidates))]
    if len({tuple((cause.kind, cause.parameters, cause.factor) for cause in causes) for causes in candidates}) > 1:
        return []
    agreed = []
    for same in zip(*candidates, strict=True):
        first = same[0]
        assert isinstance(first.evidence, Counting)
        matches = [axes for cause in same if isinstance(cause.evidence, Counting) for axes in cause.evidence.matches]
        if not matches and len({(cause.axes, cause.evidence) for cause in same}) > 1:
            return []
        evidence = dataclasses.replace(first.evidence, matches=tuple(dict.fromkeys(matches)))
        agreed.append(dataclasses.replace(first, evidence=evidence))
    return agreed


def _some_of_a_group(
    groups: Sequence[_AlikeGroup],
    narrowed: Callable[[Sequence[int]], _AlikeGroup],
    fits: Callable[[np.ndarray], np.ndarray],
) -> Iterator[_Hypothesis]:
    """Yield the usual faults that fit if only one parameter or layer of a group has them, or some named alike.

    `fits` takes changes to the right powers. A class that is too small to matter is left out of the search.
    """
    for group in groups:
        classes: dict[str, list[int]] = {}
        layers: dict[str, list[int]] = {}
        for number, param in zip(group.numbers, group.params, strict=True):
            classes.setdefault(counting.name_pattern(param.name), []).append(number)
            layers.setdefault(param.name.rpartition(".")[0], []).append(number)
        singles = [narrowed([number]) for number in group.numbers]
        singles += [narrowed(numbers) for numbers in layers.values() if len(numbers) > 1]
        named = [narrowed(numbers) for numbers in classes.values()]
        for fit in group.usual_faults():
            yield from ({part: fit} for part in singles if fits(part.change(fit)))
            total = np.abs(group.change(fit)).max()
            telling = [part for part in named if np.abs(part.change(fit)).max() > _NEGLIGIBLE * total]
            if not telling:
                continue
            chosen = np.eye(len(telling), dtype=int)
            # In a single call, some combination would fit by chance.
            if len(telling) <= _MOST_CLASSES and len(group.change(fit)) > 1:
                chosen = np.array(list(itertools.product((0, 1), repeat=len(telling))))
            for row in chosen[fits(np.tensordot(chosen, [part.change(fit) for part in telling], 1))]:
                yield {narrowed(sorted(n for part in itertools.compress(telling, row) for n in part.numbers)): fit}


def infer_formula(seen: Cause, norms: Sequence[float], returned: float, p: float, tolerance: float) -> list[Cause]:
    """Return the cause, if a norm follows from those of the parameters by a wrong formula."""
    right = reference.norm(np.array(norms), p)
    formulas: dict[Literal["no-root", "sum", "mean", "max", "L2 norm"], float] = {
        "no-root": right if math.isinf(p) else right**p,
        "sum": sum(norms),
        "mean": sum(norms) / len(norms),
        "max": max(norms),
        "L2 norm": math.hypot(*norms),
    }
    matching = [name for name, value in formulas.items() if math.isclose(value, returned, rel_tol=tolerance)]
    if len(matching) != 1 or math.isclose(right, returned, rel_tol=tolerance):
        return []
    evidence = WrongFormula(matching[0], returned, right)
    return [dataclasses.replace(seen, kind=CauseKind.EXPONENT, factor=returned / right, evidence=evidence)]


def left_out(seen: Cause, missing: Sequence[ParamLayout], params: Sequence[ParamLayout]) -> list[Cause]:
    """Return the causes of a norm that lacks these parameters."""
    return counting.by_placement(seen, Cause(CauseKind.LEFT_OUT, factor=0.0, evidence=Counting()), missing, params)
