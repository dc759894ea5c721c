"""One quantity on one layout, and how any two of them agree.

Figures are sorted into nested classes once, and every view only looks a pair up. So agreement is transitive, and no
two views can differ on it.

The results hold a gradient's digest, the nearest multiple of the reference's, and the length of what that leaves. With
factors `f` and `g` and rests `r` and `s`, two gradients are between hypot(f - g, r - s) and hypot(f - g, r + s) apart.
The bits are not known if a trainer hides them, or if a job leaves them Partial or at unknown positions.
"""

import enum
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass


class Quantity(enum.StrEnum):
    """What is compared, in the order in which a step makes it."""

    BEFORE = "gradients before the clip"
    NORM = "norm"
    LOGGED = "logged norm"
    COEFFICIENT = "coefficient"
    AFTER = "gradients after the clip"


GRADIENTS = (Quantity.BEFORE, Quantity.AFTER)
NUMBERS = (Quantity.NORM, Quantity.LOGGED, Quantity.COEFFICIENT)


class Agreement(enum.StrEnum):
    """How two figures agree, from the closest to the furthest. `reports/terms.py` explains each."""

    BITWISE = "bitwise"
    ROUNDED = "equal once rounded"
    BOUNDED = "within bound"
    UNKNOWN = "not compared"
    BOTH_WRONG = "both wrong"
    DIFFERENT = "different"


AGREEMENTS = tuple(Agreement)
LEVELS = (Agreement.BITWISE, Agreement.BOUNDED, Agreement.BOTH_WRONG)
"""What it means for two figures to share the first, the second or only the third of their classes."""
_RIGHT = frozenset({Agreement.BITWISE, Agreement.ROUNDED, Agreement.BOUNDED})


@dataclass(eq=False, slots=True)
class Figure:
    """A number, one parameter's gradient or all the gradients, beside the reference's."""

    versus: Agreement
    """How it agrees with the reference."""
    bits: Hashable = None
    """A key that is equal only for equal bits, or None if they are not known."""
    value: float | None = None
    """A number itself. Of a gradient that was not compared, its norm."""
    factor: float = 1.0
    """The multiple of the reference that is nearest."""
    rest: float = 0.0
    """What that multiple leaves, as a share of the reference."""
    bound: float = 0.0
    copies_differ: bool = False
    copies_error: float | None = None
    is_reference: bool = False
    classes: tuple[int, ...] = ()

    @property
    def error(self) -> float:
        """The distance from the reference, as a share of that."""
        return math.hypot(self.factor - 1, self.rest)

    @property
    def is_multiple(self) -> bool:
        """Whether a factor explains nearly all of its difference from the reference. It does for a number."""
        if self.value is not None:
            return True
        explained = self.rest <= max(self.bound, abs(self.factor - 1) / 20)
        return not self.copies_differ and (self.versus != Agreement.DIFFERENT or explained)


def agreement(one: Figure | None, other: Figure | None) -> Agreement:
    """Return how two classified figures agree."""
    if one is None or other is None:
        return Agreement.UNKNOWN
    if one.is_reference or other.is_reference:
        return other.versus if one.is_reference else one.versus
    if Agreement.UNKNOWN in (one.versus, other.versus):
        return Agreement.UNKNOWN
    shared = (level for level, first, second in zip(LEVELS, one.classes, other.classes, strict=True) if first == second)
    return next(shared, Agreement.DIFFERENT)


def ratio(one: Figure, other: Figure) -> float | None:
    """Return how many times the other figure this one is, or None unless it is a multiple of it."""
    if one.value is not None and other.value is not None:
        top, bottom = one.value, other.value
    elif one.is_multiple and other.is_multiple:
        top, bottom = one.factor, other.factor
    else:
        return None
    if top == bottom:
        return 1.0
    return top / bottom if bottom else top * math.inf


def classify(figures: Sequence[Figure]) -> None:
    """Give each figure its classes. Right figures are within their bounds of one another, by way of the reference."""
    numbers: dict[Hashable, int] = {}
    same_bits = [numbers.setdefault(figure if figure.bits is None else figure.bits, len(numbers)) for figure in figures]
    if all(map(_is_right, figures)):
        close = alike = [0] * len(figures)
    else:
        close, alike = _numbered(figures, _are_close), _numbered(figures, _may_be_close)
    for figure, *classes in zip(figures, same_bits, close, alike, strict=True):
        figure.classes = _one_tuple(*classes)


@functools.lru_cache(maxsize=4096)
def _one_tuple(*classes: int) -> tuple[int, ...]:
    """Most figures have the same few classes."""
    return classes


def _numbered(figures: Sequence[Figure], belong_together: Callable[[Figure, Figure], bool]) -> list[int]:
    """Return the number of each figure's class. It joins the first class whose first member it belongs with."""
    firsts: list[Figure] = []
    numbers = []
    for figure in figures:
        number = next((i for i, first in enumerate(firsts) if belong_together(figure, first)), len(firsts))
        if number == len(firsts):
            firsts.append(figure)
        numbers.append(number)
    return numbers


def _is_right(figure: Figure) -> bool:
    return figure.versus in _RIGHT


def _are_close(one: Figure, other: Figure) -> bool:
    """Two wrong figures are close if even the most that they can be apart is within their bounds."""
    if _is_right(one) or _is_right(other):
        return _is_right(one) and _is_right(other)
    if one.bits is not None and one.bits == other.bits:
        return True
    most = math.hypot(one.factor - other.factor, one.rest + other.rest)
    return not (one.copies_differ or other.copies_differ) and most <= _shared_bound(one, other)


def _may_be_close(one: Figure, other: Figure) -> bool:
    """They differ only if even the least that they can be apart is beyond their bounds."""
    if _is_right(one) or _is_right(other):
        return _is_right(one) and _is_right(other)
    if not math.isfinite(one.error) and not math.isfinite(other.error):
        return True
    least = math.hypot(one.factor - other.factor, one.rest - other.rest)
    return least <= _shared_bound(one, other) or (one.copies_differ and other.copies_differ and one.value is None)


def _shared_bound(one: Figure, other: Figure) -> float:
    """Rounding errors grow and shrink with the values."""
    return one.bound * abs(one.factor) + other.bound * abs(other.factor)
