"""Finds out how often each parameter is counted in the norm, and along which axis that goes wrong.

Each group of parameters is fitted by itself. The fits together must also predict the failing call. Each placement
that is miscounted gets a cause of its own, unless every parameter has the same fault.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import Counting, NotCounting, Operation
from clipcheck.core.param_layout import ParamLayout, Role
from clipcheck.core.shards import root
from clipcheck.core.verdict import CheckName
from clipcheck.diagnosis import fitting
from clipcheck.diagnosis.fields import located
from clipcheck.diagnosis.fitting import CountFit
from clipcheck.diagnosis.judged_call import JudgedCall

_MOST_PARAMETERS = 16
"""Up to this many are probed one by one, if probing one of each group explains nothing."""
_MOST_CLASSES = 48
_HOLD_OTHER_ELEMENTS = (Role.SPLIT, Role.STAGE)


class Counted(NamedTuple):
    """What the probes of the counting showed."""

    causes: list[Cause]
    """If they explain nothing, this is one `unexplained` cause that says why."""
    is_all_once: bool = False
    is_blurred: bool = False
    """Whether even the probes came back with 16 bits of precision."""

    @property
    def is_explained(self) -> bool:
        """Whether the counting accounts for the failure."""
        return self.causes[0].kind is not CauseKind.UNEXPLAINED


Fitted = tuple[Sequence[ParamLayout], CountFit]
"""Parameters that are counted alike, and how."""


def name_pattern(name: str) -> str:
    """Return a parameter's name without its numbers, which its counterparts in other layers share."""
    return re.sub(r"\d+", "*", name)


def finer_classes(params: Sequence[ParamLayout]) -> Iterator[dict[str, str]]:
    """Yield ways to class parameters: by their names without numbers and then, if they are few, one by one."""
    classes = {param.name: name_pattern(param.name) for param in params}
    if len({(classes[param.name], param.sizes.tobytes()) for param in params}) <= _MOST_CLASSES:
        yield classes
    if len(set(classes.values())) < len(params) <= _MOST_PARAMETERS:
        yield {param.name: param.name for param in params}


def explain(call: JudgedCall, classes: Mapping[str, str] | None = None) -> Counted:
    """Probe one parameter of each group or, given `classes`, of each class. Raises `RanksFailed`."""
    if not call.can_probe:
        return Counted([_unexplained(call, "unprobed")])
    measured = [(params, fitting.measure(call, params)) for params in _grouped(call.params, classes)]
    if unfitted := tuple(params[0].name for params, fit in measured if fit is None):
        return Counted([dataclasses.replace(_unexplained(call, "unfitted"), parameters=unfitted)])
    groups = [(params, fit) for params, fit in measured if fit is not None]
    causes = miscounts(call.cause(CauseKind.UNEXPLAINED, CheckName.NORM), groups, call.params, call.expected.p)
    if not causes:
        is_blurred = any(fit.tolerance == fitting.LOOSE for _, fit in groups)
        return Counted([_unexplained(call, "once")], is_all_once=True, is_blurred=is_blurred)
    if _predicts(call, groups):
        return Counted(causes)
    # A wrong reduce op mixes the groups, so that their separate fits cannot predict the total.
    if causes[0].kind is CauseKind.REDUCE_OP:
        return Counted(causes[:1])
    return Counted([dataclasses.replace(_unexplained(call, "unpredicted"), related=causes[0])])


def _grouped(params: Sequence[ParamLayout], classes: Mapping[str, str] | None) -> list[list[ParamLayout]]:
    groups: dict[Hashable, list[ParamLayout]] = {}
    for param in params:
        if param.sizes.any():
            finer = (classes[param.name], param.sizes.tobytes()) if classes else None
            groups.setdefault((param.group, finer), []).append(param)
    return list(groups.values())


def _unexplained(call: JudgedCall, result: Literal["unprobed", "once", "unfitted", "unpredicted"]) -> Cause:
    return call.cause(CauseKind.UNEXPLAINED, CheckName.NORM, NotCounting(call.quote(CheckName.NORM).message, result))


def miscounts(seen: Cause, groups: Iterable[Fitted], all_params: Sequence[ParamLayout], p: float) -> list[Cause]:
    """Return the causes that the fits show. Groups with the same fault share theirs."""
    faults: dict[Cause, list[ParamLayout]] = {}
    for params, fit in groups:
        if fault := interpret(fit, params[0], p):
            faults.setdefault(fault, []).extend(params)
    return [cause for fault, params in faults.items() for cause in by_placement(seen, fault, params, all_params)]


def by_placement(
    seen: Cause, fault: Cause, params: Sequence[ParamLayout], all_params: Sequence[ParamLayout]
) -> list[Cause]:
    """Return a cause for each placement of the parameters that have the fault, or only one if all parameters do.

    `seen` gives their dtype and their ranks.
    """
    assert isinstance(fault.evidence, Counting)
    is_every_parameter = len(params) == sum(param.sizes.any() for param in all_params)
    evidence = dataclasses.replace(fault.evidence, is_every_parameter=is_every_parameter)
    cause = dataclasses.replace(seen, kind=fault.kind, axes=fault.axes, factor=fault.factor, evidence=evidence)
    names: dict[str, list[str]] = {}
    for param in params:
        names.setdefault("" if is_every_parameter else str(param.placement), []).append(param.name)
    return [located(dataclasses.replace(cause, parameters=tuple(alike)), all_params) for alike in names.values()]


def _fault(kind: CauseKind, axes: Sequence[str] = (), count: float | None = None, how: Counting | None = None) -> Cause:
    return Cause(kind, axes=tuple(axes), factor=count, evidence=how or Counting())


def interpret(fit: CountFit, param: ParamLayout, p: float) -> Cause | None:
    """Return what is wrong with a fit, as a cause that names no parameter."""
    if fit.factor == 0:
        return _fault(CauseKind.LEFT_OUT, count=0.0)
    if not fit.summed:
        partial = [axis for axis, role in param.roles.items() if role is Role.PARTIAL]
        return _fault(CauseKind.PARTIAL_NOT_SUMMED, partial)
    done = {axis: operation for (axis, size), operation in zip(param.grid, fit.operations, strict=True) if size > 1}
    return _over_shards(done, param, p) or _wrong_count(done, fit, param, p)


def _over_shards(done: Mapping[str, Operation], param: ParamLayout, p: float) -> Cause | None:
    """Return the fault along an axis whose ranks hold different elements."""
    right = fitting.right_operation(p)
    wrong = [axis for axis in done if param.roles[axis] in _HOLD_OTHER_ELEMENTS and done[axis] != right]
    if never := [axis for axis in wrong if done[axis] == "none"]:
        return _fault(CauseKind.NEVER_REDUCED, never, how=Counting("none"))
    if not wrong:
        return None
    operation = done[wrong[0]]
    return _fault(
        CauseKind.LEFT_OUT if operation == "first" else CauseKind.REDUCE_OP, wrong[:1], how=Counting(operation)
    )


def _wrong_count(done: Mapping[str, Operation], fit: CountFit, param: ParamLayout, p: float) -> Cause | None:
    """Return the fault in how copies are counted, or in the factor."""
    sizes = {axis: size for axis, size in param.grid if axis in done}
    copies, count = {}, fit.factor
    for axis, operation in done.items():
        if param.roles[axis] not in _HOLD_OTHER_ELEMENTS and operation in ("sum", "norms"):
            holders = int((param.sizes > 0)[param.ranks].sum(param.axes.index(axis)).max())
            copies[axis] = holders if param.roles[axis] is Role.TIED else sizes[axis]
            count *= copies[axis] ** p if operation == "norms" else copies[axis]
    tolerance = fit.tolerance * (1 if math.isinf(p) else p)
    if math.isclose(count, 1, rel_tol=tolerance):
        return None  # a mean over copies is right too
    for axis in copies:
        if done[axis] == "norms" or math.isinf(p):
            return _fault(CauseKind.REDUCE_OP, [axis], how=Counting(done[axis], "copies"))
    # Once Partial terms are added the copies are equal, so a further sum over them shows only as a factor.
    all_copies = copies | {axis: sizes[axis] for axis in done if param.roles[axis] is Role.PARTIAL}
    if matches := matching_axes(copies, count, tolerance) or matching_axes(all_copies, count, tolerance):
        is_tied = [param.roles[axis] for axis in matches[0]] == [Role.TIED]
        how = Counting(over="tied-stages" if is_tied else "copies", matches=matches)
        times = math.prod(all_copies[axis] for axis in matches[0])
        return _fault(CauseKind.OVER_COUNTED, matches[0], float(times), how)
    if matches := matching_axes(sizes, 1 / count, tolerance):
        # A mean is the likeliest way to divide.
        matches = tuple(axes for axes in matches if all(done[axis] == "sum" for axis in axes)) or matches
        share = 1 / math.prod(sizes[axis] for axis in matches[0])
        return _fault(CauseKind.UNDER_COUNTED, matches[0], share, Counting(matches=matches))
    return _fault(CauseKind.MISCOUNTED, count=float(f"{count:.6g}"))


def matching_axes(sizes: Mapping[str, int], product: float, tolerance: float) -> tuple[tuple[str, ...], ...]:
    """Return each set of axes whose sizes have that product, the smallest sets first."""
    subsets = (axes for n in range(1, len(sizes) + 1) for axes in itertools.combinations(sizes, n))
    return tuple(s for s in subsets if math.isclose(math.prod(sizes[axis] for axis in s), product, rel_tol=tolerance))


def _predicts(call: JudgedCall, groups: Sequence[Fitted]) -> bool:
    """Return whether the fits give the norms of the failing call, and not the right one."""
    expected, p = call.expected, call.expected.p
    shares = [
        fit.apply(param, call.observation.powers(param.name, fit.summed), p)
        for params, fit in groups
        for param in params
    ]
    predicted = root(fitting.joined(shares, p), p)
    tolerance = 2 * expected.bounds.norm + max(fit.tolerance for _, fit in groups)
    if np.allclose(predicted, expected.norm, rtol=expected.bounds.norm, atol=0):
        return False
    return bool(np.allclose(predicted, np.array(call.norms, dtype=float), rtol=tolerance, atol=0))
