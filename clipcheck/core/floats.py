"""The four floating-point formats, as far as the judge needs them. Values are always held in float64."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Format(NamedTuple):
    """The range and precision of one dtype."""

    torch_name: str
    digits: int
    """Bits of precision, the implicit one included."""
    lowest_exponent: int
    """The smallest positive value is 2 to this power."""
    largest: float

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.digits


FORMATS = {
    "bf16": Format("bfloat16", 8, -133, (2 - 2.0**-7) * 2.0**127),
    "fp16": Format("float16", 11, -24, 65504.0),
    "fp32": Format("float32", 24, -149, (2 - 2.0**-23) * 2.0**127),
    "fp64": Format("float64", 53, -1074, float(np.finfo(np.float64).max)),
}
NAMES = {format.torch_name: name for name, format in FORMATS.items()}
ROUNDOFFS = {name: format.roundoff for name, format in FORMATS.items()} | {"tf32": FORMATS["fp16"].roundoff}
"""Of every format in which a job may compute. No tensor is held in TF32."""
COMPLEX = {"fp16": "complex32", "fp32": "complex64", "fp64": "complex128"}
"""torch's name for the dtype whose real and imaginary parts have that format."""


def torch_name(dtype: str, is_complex: bool = False) -> str:
    """Return torch's name for a format, or for the complex numbers that are made of it."""
    return COMPLEX[dtype] if is_complex else FORMATS[dtype].torch_name


def spacing(values: ArrayLike, dtype: str) -> np.ndarray:
    """Return one unit in the last place (ulp) of each value."""
    format = FORMATS[dtype]
    mantissa, exponent = np.frexp(np.asarray(values, dtype=np.float64))
    power = np.where(mantissa == 0, format.lowest_exponent, exponent - format.digits)
    return np.ldexp(1.0, np.maximum(power, format.lowest_exponent))


def round_to(values: ArrayLike, dtype: str) -> np.ndarray:
    """Round to nearest, ties to even, overflowing to infinity."""
    values = np.asarray(values, dtype=np.float64)
    if dtype == "fp64":
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype != "bf16":
            return values.astype(FORMATS[dtype].torch_name).astype(np.float64)
        step = spacing(values, dtype)
        rounded = np.rint(values / step) * step
        return np.where(np.abs(rounded) > FORMATS[dtype].largest, np.copysign(np.inf, values), rounded)


def coarsest(dtypes: Iterable[str], value: float = 0.0) -> str:
    """Return the least precise of the dtypes that can hold the value."""
    return min(dtypes, key=lambda name: (FORMATS[name].largest < value, FORMATS[name].digits), default="fp32")


def furthest(values: Iterable[float | None], expected: float | None) -> float | None:
    """Return the value that is furthest from the expected one. If that is not finite, a finite value is furthest."""

    def distance(value: float) -> float:
        if expected is not None and not math.isfinite(expected):
            return float(math.isfinite(value))
        return math.inf if math.isnan(value) else abs(value - (expected or 0))

    return max((value for value in values if value is not None), key=distance, default=None)
