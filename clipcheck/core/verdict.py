"""What the judge returns."""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field


class CheckName(enum.StrEnum):
    """Every check, in the order that results list them. docs/causes.md says what each demands."""

    NORM = "norm"
    LOGGED = "logged"
    RANKS_AGREE = "ranks_agree"
    COEFFICIENT = "coefficient"
    GRADS = "grads"
    REPLICAS_AGREE = "replicas_agree"
    UNTOUCHED = "untouched"
    NONFINITE = "nonfinite"
    REPEATABLE = "repeatable"
    SYNCED = "synced"
    TRAJECTORY = "trajectory"
    PARITY = "parity"
    COUNTED_ONCE = "counted_once"
    TOKEN_WEIGHTS = "token_weights"
    UPDATE = "update"


class Grade(enum.StrEnum):
    """How close a result is to the expected one, from the best to the worst."""

    BITWISE = "bitwise"
    BOUNDED = "within bound"
    OUTSIDE = "outside"


BITWISE, BOUNDED, OUTSIDE = _GRADES = (Grade.BITWISE, Grade.BOUNDED, Grade.OUTSIDE)
CHECKS = tuple(CheckName)
TROUBLES = ("error", "hang", "crash")
"""The statuses of a case in which nothing could be checked. A known failure names them as it names checks."""


@dataclass(frozen=True)
class Check:
    """The result of one check."""

    grade: Grade = BITWISE
    error: float | None = None
    """Relative, at the worst place. None for a check that is not numeric."""
    bound: float | None = None
    ulps: float | None = None
    message: str = ""
    ranks: tuple[int, ...] = ()
    """The ranks at fault."""

    @property
    def severity(self) -> tuple[int, float]:
        """A key that sorts by grade, and then by the share of its bound that the error takes."""
        return _GRADES.index(self.grade), (self.error or 0.0) / (self.bound or 1.0)


@dataclass(frozen=True)
class Verdict:
    """The results of all the checks that apply."""

    checks: Mapping[CheckName, Check]
    coefficients: Mapping[int, float] = field(default_factory=dict)
    """The factor that each rank applied, where it is furthest from the right one."""
    params: Mapping[str, float] = field(default_factory=dict)
    """Each parameter's worst relative error."""
    wrong: Mapping[str, Mapping[int, float]] = field(default_factory=dict)
    """For each parameter that is outside its bound: the factor applied on each rank at fault."""

    def failed(self, bitwise: bool | Collection[CheckName] = False) -> list[CheckName]:
        """Return the checks that are outside their bounds, or not bitwise where `bitwise` asks that of them."""
        exact = CHECKS if bitwise is True else bitwise or ()
        grades = ((name, self.checks[name].grade) for name in CHECKS if name in self.checks)
        return [name for name, grade in grades if grade == OUTSIDE or (grade == BOUNDED and name in exact)]
