"""The one precision policy: how far rounding can take a right gradient.

Rounding errors grow through a model, but a fault loses over half of the digits. So a gradient may be off by the root of
the roundoff `u` of the coarsest format in either run. That format is read off the autograd graph, autocast, FSDP's
policies and the precision of matrix products. Rounding turns a gradient more than it stretches it, so its norm is held
tighter: to twice its angle, or `norm_rtol`. That rule needs more than 8 elements.

What is measured changes the bound:

- A run from weights that are moved by one rounding raises it to 4 times what each gradient moved.
- In 16 bits, a median angle below the root of `u` raises it to 4 times that angle. An audit cannot rule out ReLU, and
  takes 12 times.
- Runs that weigh their tokens differently lower it to a quarter of that difference, but not below `4u`.
- Weights that have drifted apart by a share `d` raise it by `64d`, or with kinks to 1/4. Once `64d` is above 0.1, or
  with routing above the root of `u`, the step is not judged. `parity` aligns the weights where drift would add a
  quarter.

A gradient that is zero but for rounding, such as that of a key's bias, has no relative error to speak of. So a matrix
may always be off by `u` times the model's median element, and a vector by `12u` times the largest typical element in
its module. One that is all zeros gets only the allowance of fp32, since rounding in 16 bits leaves noise and no zeros.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clipcheck.core.floats import FORMATS, ROUNDOFFS
from clipcheck.core.recording_format import Passes

MULTIPLE = 12
"""A right result may be this many times as far from float64 as one device is in the same precision."""
MEASURED_MULTIPLE = 4
"""A right run may be this many times as far from the reference as rounding was seen to take one."""
WIDEST = 0.25
"""A factor of 2, or one of two equal terms left out, is an error of at least 1/2. No bound is above half of that."""
FLOAT8_ROUNDOFF = 2.0**-4
"""That of e4m3. Roundings to 8 bits have no bias, so they change a gradient's length by less than one of them."""


@dataclass(frozen=True)
class Precision:
    """The coarsest format in which some runs compute, and the tolerances that follow from it."""

    dtype: str
    is_smooth: bool | None = True
    """False if the model has ReLU, max pooling or routing, and None if its graph was not seen."""
    stored: str = "fp32"
    """The coarsest dtype in which the gradients are held."""
    has_float8: bool = False
    """Whether products are taken in 8 bits. Two layouts scale their operands otherwise, and so round them all apart."""

    @classmethod
    def of(cls, passes: Sequence[Passes], stored: str = "fp32") -> "Precision":
        """Return the precision of some recorded passes."""
        dtypes = sorted({dtype for rank in passes for dtype in rank.dtypes if dtype in ROUNDOFFS})
        coarsest = max(dtypes, key=ROUNDOFFS.__getitem__, default="fp32")
        return cls(coarsest, not any(rank.has_kinks for rank in passes), stored)

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return ROUNDOFFS[self.dtype]

    @property
    def is_reduced(self) -> bool:
        """Whether the format has fewer digits than fp32."""
        return self.roundoff > ROUNDOFFS["fp32"]

    @property
    def half_digits(self) -> float:
        """The relative error that costs half of the format's digits. Rounding stays below it, and faults do not."""
        return max(math.sqrt(self.roundoff), FLOAT8_ROUNDOFF * self.has_float8)

    @property
    def rtol(self) -> float:
        """The allowed distance between two right gradients, as a share of their norm. It holds for replicas too."""
        if self.has_float8:
            return WIDEST
        if self.is_smooth is False:  # one rounding can switch a unit on or off
            return min(MULTIPLE * self.half_digits, WIDEST)
        return self.half_digits

    @property
    def norm_rtol(self) -> float:
        """The allowed relative error in the norm of a gradient that points the right way."""
        if not self.is_reduced or self.has_float8:
            return self.half_digits
        return min(self.half_digits, max(MULTIPLE * self.roundoff, math.sqrt(ROUNDOFFS[self.stored])))

    def zero_atol(self, atol: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return how large gradients can be whose counterparts are all zeros, given their `noise_floors`.

        Rounding in 16 bits leaves noise, and no zeros, unless the elements underflow.
        """
        smallest = 2.0 ** FORMATS.get(self.dtype, FORMATS["fp32"]).lowest_exponent
        return np.maximum(atol * min(1.0, ROUNDOFFS["fp32"] / self.roundoff), MULTIPLE * smallest * np.sqrt(sizes))

    def measured_rtol(self, angles: np.ndarray) -> float:
        """Return `rtol`, raised by the rounding that the angles between two runs' gradients show.

        In 16 bits, rounding turns every gradient by an angle that grows with the model's depth. A fault changes the
        factor, or only some parameters, or most of the digits. So the median angle measures the rounding.
        """
        if not self.is_reduced or not angles.size or not np.median(angles) <= self.half_digits:
            return self.rtol
        multiple = MULTIPLE if self.is_smooth is None else MEASURED_MULTIPLE
        return max(self.rtol, min(multiple * float(np.median(angles)), WIDEST))


def allowance(own_error: float, size: float, dtype: str) -> float:
    """Return how far a right result may be from float64, given how far one device is.

    For an fp64 case that error is measured in fp32, and scaled down by the 29 bits between them. It is never
    taken as less than one rounding, which luck could otherwise make it.
    """
    if dtype == "fp64":
        own_error *= 2.0**-29
    return MULTIPLE * max(own_error, FORMATS[dtype].roundoff * size)


def long_sum_multiple(shards: np.ndarray | int) -> np.ndarray:
    """Return how many times torch's measured error on one shard a right norm of all the shards may be off.

    On the CPU that error grows almost as the square of the length, and a right clip may gather the tensor.
    """
    return np.maximum(MULTIPLE, 2 * np.minimum(shards, 8) ** 2)


def noise_floors(
    shapes: Sequence[tuple[str, Sequence[int]]], sizes: np.ndarray, norms: np.ndarray, roundoff: float
) -> np.ndarray:
    """Return how large each parameter's gradient can be if it is zero but for rounding, as that of a key's bias is.

    The terms that cancel in it are about as large as the elements of other gradients, above all those of its module.
    `shapes` has each parameter's name and shape, `sizes` its number of elements, and `norms` its gradient's norm.
    """
    typical = np.nan_to_num(norms / np.sqrt(np.maximum(sizes, 1)), nan=0.0, posinf=0.0)
    median = float(np.median(typical[typical > 0])) if typical.any() else 0.0
    modules = [name.rpartition(".")[0] for name, _ in shapes]
    largest: dict[str, float] = {}
    for module, element in zip(modules, typical.tolist(), strict=True):
        largest[module] = max(largest.get(module, median), element)
    scales = []
    for (_, shape), module in zip(shapes, modules, strict=True):
        is_matrix = sum(length > 1 for length in shape) > 1
        scales.append(median if is_matrix else MULTIPLE * largest[module])
    return roundoff * np.array(scales) * np.sqrt(sizes)
