"""Finds out whether a hidden clip has scaled pieces of the gradients by different factors, and what the pieces are."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from clipcheck.core import evidence as ev
from clipcheck.core import reference
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.floats import FORMATS
from clipcheck.core.training import ReferenceRun
from clipcheck.diagnosis.counting import matching_axes
from clipcheck.diagnosis.step_setup import joined, tolerance_of
from clipcheck.judge.tensors import Compared, with_expected
from clipcheck.judge.training import JudgedStep

Owner = TypeVar("Owner")

_NORMS_MATCH = 1e-2
"""Elements too small to tell one factor from another may be counted in the wrong piece, which moves its norm."""


def diagnose_pieces(run: ReferenceRun, step: JudgedStep, groups: int) -> Cause | None:
    """Return the cause, if a step's update is its right gradients, scaled by a few different factors."""
    exact = run.exact[step.number]
    pairs = [pair for pair in with_expected(step.update or (), exact.gradients) if pair[1].any()]
    got, right = joined(pairs)
    assert run.sgd_rate is not None
    rounding = 4 * FORMATS[run.weight_dtype].roundoff * max(abs(w).max() for w in exact.weights.values()) / run.sgd_rate
    noise = rounding + tolerance_of(run) * math.sqrt(np.mean(got**2))
    factors = _factors(got, right, noise, most=max(len(exact.gradients), len(step.observation.readings)))
    if len(factors) < 2:
        return None
    labels = [_labels(pair, factors, noise) for pair in pairs]
    norms = [
        _norm_of_piece(run, step.number, pairs, [of_shard == n for of_shard in labels]) for n in range(len(factors))
    ]
    arguments = run.arguments
    is_unscaled = [math.isclose(factor, 1, rel_tol=_NORMS_MATCH / 10) for factor in factors]
    by_own_norm = all(
        unscaled
        or math.isclose(factor, reference.coefficient(norm, arguments.max_norm, arguments.eps), rel_tol=_NORMS_MATCH)
        for factor, norm, unscaled in zip(factors, norms, is_unscaled, strict=True)
    )
    of_params = _one_label_each([shard.param for shard, _ in pairs], labels)
    of_ranks = _one_label_each([shard.ranks[0] for shard, _ in pairs], labels)
    in_order = list(dict.fromkeys(int(label) for of_shard in labels for label in of_shard))
    # Slices of a flat buffer can end where parameters do. Then only their number says that they are the ranks'.
    experts = {param.name for param in step.observation.params if param.expert}
    parts_experts = len({(name in experts, label) for name, label in of_params.items()}) == 2 and bool(experts)
    is_by_kind = len(factors) == groups or parts_experts
    is_slices = not of_params or (not is_by_kind and not any(is_unscaled) and bool(_axes_of_size(step, len(factors))))
    if by_own_norm and (of_ranks or is_slices):
        axes = _axes_apart(step, of_ranks) if of_ranks else _axes_of_size(step, len(factors))
        evidence = ev.ClippedApart("ranks", tuple(norms[label] for label in in_order), exact.norm)
        return Cause(CauseKind.NEVER_REDUCED, axes=axes, evidence=evidence)
    wrong = {n for n, factor in enumerate(factors) if not math.isclose(factor, exact.coefficient, rel_tol=_NORMS_MATCH)}
    held = [shard for (shard, _), of_shard in zip(pairs, labels, strict=True) if wrong.intersection(of_shard)]
    if by_own_norm:
        left = tuple(name for name, label in of_params.items() if is_unscaled[label])
        scaled = [label for label in of_params.values() if not is_unscaled[label]]
        is_each = len(set(scaled)) == len(scaled)
        pieces = tuple(norms[label] for label in in_order if not is_unscaled[label])
        return Cause(
            CauseKind.UNEVEN, left, evidence=ev.ClippedApart("parameters" if is_each else "groups", pieces, exact.norm)
        )
    if not held:
        return None
    names, ranks = tuple(dict.fromkeys(shard.param for shard in held)), tuple(sorted({s.ranks[0] for s in held}))
    extent: ev.Extent = "parameters" if of_params else "ranks" if of_ranks else "both"
    if all(is_unscaled[label] for label in wrong):
        return Cause(CauseKind.UNEVEN, names, ranks=ranks, evidence=ev.Unscaled(extent))
    seen = [factors[label] for label in wrong]
    return Cause(
        CauseKind.UNEVEN, names, ranks=ranks, evidence=ev.ManyFactors(extent, min(seen), max(seen), exact.coefficient)
    )


def _factors(got: np.ndarray, right: np.ndarray, noise: float, most: int) -> list[float]:
    """Return the factors that give every element between them, or none if that takes more than `most`."""
    factors: list[float] = []
    while got.size and len(factors) < most:
        largest = np.argmax(abs(right))
        if not right[largest]:
            return []
        factors.append(float(got[largest] / right[largest]))
        is_left = ~(abs(got - factors[-1] * right) <= 2 * noise)
        got, right = got[is_left], right[is_left]
    return [] if got.size else factors


def _labels(pair: Compared, factors: Sequence[float], noise: float) -> np.ndarray:
    """Return the index of each element's factor. If one fits the whole shard, it is every element's."""
    shard, right = pair
    misses = abs(shard.values - np.outer(factors, right))
    best = int(np.argmin(misses.max(axis=1)))
    return np.full(len(right), best) if misses[best].max() <= 2 * noise else misses.argmin(axis=0)


def _norm_of_piece(run: ReferenceRun, number: int, pairs: Sequence[Compared], members: Sequence[np.ndarray]) -> float:
    """Return the norm of some elements of the right gradients. One that several ranks hold is counted once."""
    gradients = run.exact[number].gradients
    masks = {name: np.zeros(values.shape, bool) for name, values in gradients.items()}
    for (shard, _), is_member in zip(pairs, members, strict=True):
        masks[shard.param][shard.window] |= is_member.reshape(shard.part.shape)
    return reference.norm(np.concatenate([gradients[name][mask] for name, mask in masks.items()]), run.arguments.p)


def _one_label_each(owners: Sequence[Owner], labels: Sequence[np.ndarray]) -> dict[Owner, int]:
    """Return the label of each parameter or rank. It is empty if one of them has several."""
    label_of: dict[Owner, int] = {}
    for owner, of_shard in zip(owners, labels, strict=True):
        for label in np.unique(of_shard).tolist():
            if label_of.setdefault(owner, label) != label:
                return {}
    return label_of


def _axes_apart(step: JudgedStep, of_ranks: dict[int, int]) -> tuple[str, ...]:
    """Return the axes along which neighbours have different factors."""
    param = step.observation.params[0]
    pairs = [pair for pair in itertools.combinations(of_ranks, 2) if of_ranks[pair[0]] != of_ranks[pair[1]]]
    apart = [param.axes_between(*pair) for pair in pairs]
    return tuple(axis for axis in param.axes if [axis] in apart)


def _axes_of_size(step: JudgedStep, count: int) -> tuple[str, ...]:
    """Return the axes that have this many ranks between them, or none if that leaves a choice."""
    sizes = {axis: size for axis, size in step.observation.params[0].grid if size > 1}
    matches = matching_axes(sizes, count, tolerance=0)
    return matches[0] if len(matches) == 1 else ()
