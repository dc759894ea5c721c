"""The gradients were wrong before the clip. By what factor, or along which axis?"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from clipcheck.diagnosis.evidence import Cause, some
from clipcheck.judge.training import Share, length


def common_factors(shares: Iterable[Share], tolerance: float) -> dict[str, float | None]:
    """For each parameter, the one factor by which it is off on every rank, or None if there is none."""
    found: dict[str, float | None] = {}
    for name, group in itertools.groupby(sorted(shares, key=lambda s: s.param), lambda s: s.param):
        got, right = (np.concatenate(arrays) for arrays in zip(*((s.got, s.due) for s in group), strict=True))
        factor = float(got @ right / (right @ right)) if right.any() else 1.0
        found[name] = factor if length(got - factor * right) <= tolerance * length(got) else None
    return found


def alike(factors: Mapping[str, float | None], first: str, tolerance: float) -> tuple[list[str], float]:
    """The parameters that share the first one's factor, and that factor."""
    factor = factors[first] or 0.0
    return [name for name, other in factors.items() if math.isclose(other or 0, factor, rel_tol=tolerance)], factor


def off_by(names: Sequence[str], factor: float, is_all: bool, sizes: Mapping[str, float], tolerance: float) -> Cause:
    """`sizes` holds the numbers that a step divides by, each under the words for it."""
    sizes = {name: size for name, size in sizes.items() if size > 1}
    whole = factor if abs(factor) >= 1 or not factor else 1 / factor
    subsets = (subset for n in (1, 2, 3) for subset in itertools.combinations(sizes, n))
    matches = [s for s in subsets if math.isclose(math.prod(map(sizes.__getitem__, s)), whole, rel_tol=tolerance)]
    if all(".experts." in name for name in names):
        matches = [subset for subset in matches if "the size of `ep`" in subset] or matches
    is_inverse, whole = whole != factor, round(whole) if matches else whole
    times = f"{whole:.6g}" if not is_inverse else f"1/{whole:.6g}"
    equals = f" {whole:.6g} is {', or '.join(' × '.join(subset) for subset in matches[:3])}." if matches else ""
    which = "Every gradient is" if is_all else f"The gradients of {some(names)} are"
    return Cause("gradient-factor", f"{which} {times} times what one device gives, before any clipping.{equals}")


def never_summed(names: Sequence[str], axis: str) -> Cause:
    text = f"are never summed over `{axis}`: its ranks hold different values for the same elements"
    return Cause("never-summed", f"The gradients of {some(names)} {text}.")
