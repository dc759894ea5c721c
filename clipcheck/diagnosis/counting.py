"""How often is each piece counted, and along which axis?

A probe gives one parameter a single non-zero element, of another size on every rank. What each rank then
reports is fitted with one operation for each mesh axis, and the fit must also predict the failing call.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from clipcheck.diagnosis.evidence import Cause, Evidence, Lab, Member, Spike, number, some

MOST_PARAMETERS = 16
"""Up to this many are probed one by one, if probing one of each group explains nothing."""
MOST_CLASSES = 48
TIGHT, LOOSE = 2e-6, 2e-2


class Fit(NamedTuple):
    operations: tuple[str, ...]
    """For each axis: "none", "sum", "max", "first" (only index 0 counts) or "norms" (roots are added)."""
    summed: bool
    """Whether Partial parts are added before the power is taken."""
    factor: float
    tolerance: float


class Counted(NamedTuple):
    cause: Cause | None
    all_once: bool
    summary: str
    blurred: bool = False
    """Whether even the probes came back with 16 bits of precision."""


def _apply(fit: Fit, member: Member, powers: np.ndarray, p: float) -> np.ndarray:
    """From each rank's own power to the one that it reports."""
    grid = powers[member.ranks]
    reducers: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
        "none": lambda x, axis: x,
        "sum": lambda x, axis: x.sum(axis, keepdims=True),
        "max": lambda x, axis: x.max(axis, keepdims=True),
        "first": lambda x, axis: x.take([0], axis),
        "norms": lambda x, axis: (x ** (1 / p)).sum(axis, keepdims=True) ** p,
    }
    for axis in reversed(range(grid.ndim)):
        grid = reducers[fit.operations[axis]](grid, axis)
    reported = np.empty(powers.size)
    reported[member.ranks] = grid
    return fit.factor * reported


def _add_parts(member: Member, values: np.ndarray) -> np.ndarray:
    axes = tuple(axis for axis, role in enumerate(member.roles.values()) if role == "partial")
    added = np.empty(values.size)
    added[member.ranks] = values[member.ranks].sum(axes, keepdims=True)
    return added


def _signs(member: Member) -> np.ndarray:
    """By rank: Partial parts alternate in sign, or the sum of their norms could pass for the norm of their sum."""
    indices = np.indices(member.ranks.shape)[[role == "partial" for role in member.roles.values()]]
    signs = np.empty(member.sizes.size)
    signs[member.ranks] = (-1.0) ** indices.sum(0)
    return signs


def _candidates(member: Member, p: float) -> Iterator[tuple[tuple[str, ...], bool]]:
    """The right way first, so that a tie never accuses."""
    right, wrong = ("max", "sum") if math.isinf(p) else ("sum", "max")
    others = [wrong, "first", *(["norms"] if 1 < p < math.inf else [])]
    choices = [
        ["none"]
        if size == 1
        else ["none", right, *others]
        if role in ("replica", "partial")
        else [right, "none", *others]
        for role, size in zip(member.roles.values(), member.ranks.shape, strict=True)
    ]
    combinations = sorted(
        itertools.product(*choices), key=lambda ops: sum(op != c[0] for op, c in zip(ops, choices, strict=True))
    )
    for summed in (True, False) if "partial" in member.roles.values() else (True,):
        yield from ((operations, summed) for operations in combinations)


def _measure(lab: Lab, members: Sequence[Member], p: float) -> Fit | None:
    """Sizes rise with the rank in one probe and fall in the other. Each stage's first member takes part."""
    model, exponent = members[0], 1 if math.isinf(p) else p
    chosen, held = [], np.zeros(model.sizes.size, dtype=bool)
    for member in sorted(members, key=lambda member: -np.count_nonzero(member.sizes)):
        if not (held & (member.sizes > 0)).any():
            chosen.append(member)
            held |= member.sizes > 0
    rising = np.float32(1.1 + np.sqrt(np.arange(held.size) * 1.7)).astype(float)
    inputs = [rising * held, rising[::-1] ** 2 / 4 * held * _signs(model)]
    reported = lab.probe([[Spike(m.name, 0, values * (m.sizes > 0)) for m in chosen] for values in inputs])
    seen = np.abs(np.concatenate(reported)) ** exponent
    if not np.isfinite(seen).all():
        return None
    for tolerance in (TIGHT, LOOSE):
        for operations, summed in _candidates(model, p):
            fit = Fit(operations, summed, 1.0, tolerance)
            own = [np.abs(_add_parts(model, values) if summed else values) ** exponent for values in inputs]
            predicted = np.concatenate([_apply(fit, model, powers, p) for powers in own])
            factor = seen.sum() / predicted.sum() if predicted.any() else 1.0
            if np.allclose(factor * predicted, seen, rtol=tolerance * exponent, atol=1e-30):
                return fit._replace(factor=float(factor))
    return None


def _axes(names: Sequence[str]) -> str:
    return " × ".join(f"`{name}`" for name in names)


def _matching_axes(sizes: dict[str, int], product: float, tolerance: float) -> list[tuple[str, ...]]:
    subsets = (s for n in range(1, len(sizes) + 1) for s in itertools.combinations(sizes, n))
    return [s for s in subsets if math.isclose(math.prod(sizes[axis] for axis in s), product, rel_tol=tolerance)]


def _interpret(fit: Fit, member: Member, p: float) -> Cause | None:
    """What is wrong with the fit, as the end of a sentence about the parameter."""
    if fit.factor == 0:
        return Cause("left-out", "is left out of the norm")
    if not fit.summed:
        axes = [axis for axis, role in member.roles.items() if role == "partial"]
        return Cause("partial-not-summed", f"has its Partial parts measured before they are added over {_axes(axes)}")
    right = "max" if math.isinf(p) else "sum"
    sizes = dict(zip(member.roles, member.ranks.shape, strict=True))
    done = {axis: op for axis, op in zip(member.roles, fit.operations, strict=True) if sizes[axis] > 1}
    needed = {axis: op for axis, op in done.items() if member.roles[axis] in ("split", "stage") and op != right}
    if never := [axis for axis, op in needed.items() if op == "none"]:
        return Cause("never-reduced", f"is never reduced over {_axes(never)}: ranks there do not see each other's part")
    for axis, op in needed.items():
        if op == "first":
            return Cause(
                "left-out", f"is counted only on the first rank of `{axis}`, though the others hold other parts"
            )
        how = {"max": "MAX, where powers must be added", "sum": "SUM, where the inf norm needs MAX"}
        return Cause("reduce-op", f"is reduced over `{axis}` with {how.get(op, 'a sum of norms, not of their powers')}")
    copies, factor = {}, fit.factor
    for axis, op in done.items():
        if member.roles[axis] not in ("split", "stage") and op in ("sum", "norms"):
            holders = (member.sizes > 0)[member.ranks].sum(list(member.roles).index(axis)).max()
            copies[axis] = int(holders) if member.roles[axis] == "tied" else sizes[axis]
            factor *= copies[axis] ** (p - 1) if op == "norms" else 1
    count, tolerance = factor * math.prod(copies.values()), fit.tolerance * (1 if math.isinf(p) else p)
    if math.isclose(count, 1, rel_tol=tolerance):
        return None  # a mean over copies is right too
    for axis in copies:
        if done[axis] == "norms" or math.isinf(p):
            return Cause("reduce-op", f"has the norms of its copies on `{axis}` added together")
    # Once Partial parts are added the copies are equal, so a further sum over them shows only as a factor.
    partial = {axis: sizes[axis] for axis in done if member.roles[axis] == "partial"}
    if matches := _matching_axes(copies, count, tolerance) or _matching_axes(copies | partial, count, tolerance):
        each = " or of ".join(map(_axes, matches))
        each = "stage that holds it" if [member.roles[axis] for axis in matches[0]] == ["tied"] else f"rank of {each}"
        return Cause("over-counted", f"is counted {count:.3g} times, once for each {each}")
    member_axes = [axis for axis, op in done.items() if op == "sum"]  # a mean is the likeliest way to divide
    if matches := _matching_axes({axis: sizes[axis] for axis in done}, 1 / count, tolerance):
        matches = [axes for axes in matches if set(axes) <= set(member_axes)] or matches
        by = " or of ".join(map(_axes, matches))
        return Cause("under-counted", f"is counted 1/{1 / count:.3g} times: its share is divided by the size of {by}")
    return Cause("miscounted", f"is counted {number(count)} times, which matches no mesh axis")


def finer_classes(members: Sequence[Member]) -> Iterator[dict[str, str]]:
    """Parameters whose names differ only in numbers together, and then, if they are few, each by itself."""
    classes = {member.name: re.sub(r"\d+", "*", member.name) for member in members}
    if len({(classes[member.name], member.sizes.tobytes()) for member in members}) <= MOST_CLASSES:
        yield classes
    if len(set(classes.values())) < len(members) <= MOST_PARAMETERS:
        yield {member.name: member.name for member in members}


def explain(evidence: Evidence, classes: Mapping[str, str] | None = None) -> Counted:
    """One parameter is probed for each placement or, given `classes`, for each class."""
    lab, p = evidence.lab, evidence.p
    if lab is None:
        return Counted(None, False, "")
    groups: dict[Hashable, list[Member]] = {}
    for member in (member for member in lab.members if member.sizes.any()):
        groups.setdefault((member.group, classes and (classes[member.name], member.sizes.tobytes())), []).append(member)
    fits = {}
    for key, members in groups.items():
        first, holders = members[0], np.any([member.sizes for member in members], axis=0)
        # Remembered by what is probed, so that a fit also serves other classes and models that have this parameter.
        probed = ("count", first.group, holders.tobytes(), classes and (first.name, first.sizes.tobytes()))
        fits[key] = lab.remember(probed, functools.partial(_measure, lab, members, p))
    if unfitted := [groups[key][0].name for key, fit in fits.items() if fit is None]:
        return Counted(
            None, False, f"No sum, maximum or mean over mesh axes gives what it reports for {some(unfitted)}"
        )
    fitted = [(fit, groups[key]) for key, fit in fits.items() if fit is not None]
    faults = [(cause, members) for fit, members in fitted if (cause := _interpret(fit, members[0], p))]
    if not faults:
        blurred = any(fit.tolerance == LOOSE for fit, _ in fitted)
        return Counted(None, True, "Probed by itself, each parameter is counted once", blurred)
    cause = faults[0][0]
    alike = [member for other, members in faults if other == cause for member in members]
    sentence = f"{alike[0]} {cause.sentence}"
    # A wrong reduce op mixes the groups, so that their separate fits cannot predict the total.
    if cause.kind != "reduce-op" and not _predicts(evidence, lab, fitted):
        return Counted(None, False, f"In a probe, {sentence}, but that does not account for the value")
    if len(alike) > 1:
        sentence += (
            ". So is every other parameter"
            if len(alike) == len(lab.members)
            else f". So it is for {some([m.name for m in alike[1:]], 1)}"
        )
    return Counted(Cause(cause.kind, sentence + "."), False, "")


def _predicts(evidence: Evidence, lab: Lab, fitted: Sequence[tuple[Fit, Sequence[Member]]]) -> bool:
    p = evidence.p
    shares = [_apply(fit, m, lab.powers(m.name, fit.summed), p) for fit, members in fitted for m in members]
    predicted = np.max(shares, axis=0) if math.isinf(p) else np.sum(shares, axis=0) ** (1 / p)
    tolerance = 2 * evidence.call.expected.bounds.norm + max(fit.tolerance for fit, _ in fitted)
    seen = np.array([reading.norm for reading in evidence.call.readings], dtype=float)
    is_wrong = not np.allclose(predicted, evidence.call.expected.norm, rtol=evidence.call.expected.bounds.norm, atol=0)
    return is_wrong and bool(np.allclose(predicted, seen, rtol=tolerance, atol=0))
