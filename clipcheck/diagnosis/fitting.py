"""Measures how a clip reduces one kind of parameter over the mesh.

A probe gives one parameter a single non-zero element, of another size on every rank. What each rank then reports
is fitted with one operation for each mesh axis, and one factor.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from clipcheck.core.evidence import Operation
from clipcheck.core.param_layout import ParamLayout, Role
from clipcheck.core.probing import Spike
from clipcheck.diagnosis.judged_call import JudgedCall

TIGHT, LOOSE = 2e-6, 2e-2
"""The relative tolerances of a fit, for a norm that is held in 32 and in 16 bits."""


class CountFit(NamedTuple):
    """How each rank's own power becomes the one that it reports."""

    operations: tuple[Operation, ...]
    """One for each axis."""
    summed: bool
    """Whether Partial terms are added before the power is taken."""
    factor: float
    tolerance: float

    def apply(self, param: ParamLayout, powers: np.ndarray, p: float) -> np.ndarray:
        """Return the power that each rank reports, given each rank's own."""
        return self.factor * _predict(param, [[operation] for operation in self.operations], powers[None], p)[0, 0]


def right_operation(p: float) -> Operation:
    """Return the operation that joins the powers of different shards."""
    return "max" if math.isinf(p) else "sum"


def joined(powers: ArrayLike, p: float) -> np.ndarray:
    """Return the power of several shares together. The first dim counts the shares."""
    return np.max(powers, axis=0) if math.isinf(p) else np.sum(powers, axis=0)


def measure(call: JudgedCall, params: Sequence[ParamLayout]) -> CountFit | None:
    """Probe parameters that should be treated alike, and return the fit. The first on each stage takes part."""
    model, p = params[0], call.expected.p
    chosen, held = [], np.zeros(model.sizes.size, dtype=bool)
    for param in sorted(params, key=lambda param: -np.count_nonzero(param.sizes)):
        if not (held & (param.sizes > 0)).any():
            chosen.append(param)
            held |= param.sizes > 0
    # Sizes rise with the rank in one probe, and fall in the other.
    rising = (1.1 + np.sqrt(np.arange(held.size) * 1.7)).astype(np.float32).astype(float)
    inputs = np.where(held, [rising, rising[::-1] ** 2 / 4 * _signs(model)], 0.0)
    probes = [[Spike(param.name, 0, np.where(param.sizes > 0, values, 0.0)) for param in chosen] for values in inputs]
    return _fit(model, inputs, np.concatenate(call.probe(probes)), p)


def _fit(param: ParamLayout, inputs: np.ndarray, reported: np.ndarray, p: float) -> CountFit | None:
    """Try all combinations at once, and take the one nearest to right code, so that a tie never accuses."""
    exponent = 1 if math.isinf(p) else p
    seen = np.abs(reported) ** exponent
    if not np.isfinite(seen).all():
        return None
    choices = operation_choices(param, p)
    indices = np.array(list(itertools.product(*(range(len(options)) for options in choices))), dtype=int)
    order = np.argsort(np.count_nonzero(indices, axis=1), kind="stable")
    terms = {True: _add_terms(param, inputs)}
    if Role.PARTIAL in param.roles.values():
        terms[False] = inputs
    for tolerance, (summed, values) in itertools.product((TIGHT, LOOSE), terms.items()):
        predicted = _predict(param, choices, np.abs(values) ** exponent, p).reshape(len(indices), -1)
        totals = predicted.sum(1)
        factors = np.divide(seen.sum(), totals, out=np.ones_like(totals), where=totals > 0)
        fits = (np.abs(factors[:, None] * predicted - seen) <= 1e-30 + tolerance * exponent * seen).all(1)
        if fits.any():
            best = order[np.argmax(fits[order])]
            operations = tuple(options[index] for options, index in zip(choices, indices[best], strict=True))
            return CountFit(operations, summed, float(factors[best]), tolerance)
    return None


def operation_choices(param: ParamLayout, p: float) -> list[list[Operation]]:
    """Return the operations to try along each axis, the right one first."""
    right = right_operation(p)
    others: list[Operation] = ["sum" if right == "max" else "max", "first"]
    if 1 < p < math.inf:
        others.append("norms")
    choices: list[list[Operation]] = []
    for role, size in zip(param.roles.values(), param.ranks.shape, strict=True):
        if size == 1:
            choices.append(["none"])
        elif role in (Role.REPLICA, Role.PARTIAL):
            choices.append(["none", right, *others])
        else:
            choices.append([right, "none", *others])
    return choices


def _predict(param: ParamLayout, choices: Sequence[Sequence[Operation]], powers: np.ndarray, p: float) -> np.ndarray:
    """From powers by probe and rank, return the reported ones by combination of operations, probe and rank."""
    grid = powers[:, param.ranks][None]
    for axis in reversed(range(len(choices))):
        reduced = [np.broadcast_to(_reduce(operation, grid, axis + 2, p), grid.shape) for operation in choices[axis]]
        grid = np.concatenate(reduced)
    reported = np.empty((len(grid), *powers.shape))
    reported[:, :, param.ranks] = grid
    return reported


def _reduce(operation: Operation, powers: np.ndarray, axis: int, p: float) -> np.ndarray:
    match operation:
        case "none":
            return powers
        case "sum":
            return powers.sum(axis, keepdims=True)
        case "max":
            return powers.max(axis, keepdims=True)
        case "first":
            return powers.take([0], axis)
        case "norms":
            return (powers ** (1 / p)).sum(axis, keepdims=True) ** p


def _partial_dims(param: ParamLayout) -> list[int]:
    return [dim for dim, role in enumerate(param.roles.values()) if role is Role.PARTIAL]


def _add_terms(param: ParamLayout, inputs: np.ndarray) -> np.ndarray:
    added = np.empty(inputs.shape)
    added[:, param.ranks] = inputs[:, param.ranks].sum(tuple(dim + 1 for dim in _partial_dims(param)), keepdims=True)
    return added


def _signs(param: ParamLayout) -> np.ndarray:
    """Partial terms alternate in sign, or the sum of their norms could pass for the norm of their sum."""
    signs = np.empty(param.sizes.size)
    signs[param.ranks] = (-1.0) ** np.indices(param.ranks.shape)[_partial_dims(param)].sum(0)
    return signs
