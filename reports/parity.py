"""Cross-placement parity: for the same logical gradients, each layout beside the single device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clipcheck.core.results import CheckRecord, ExpectedRecord, Result
from clipcheck.core.verdict import BITWISE, BOUNDED
from clipcheck.reports import tally

COLUMNS = {
    "norm": "norm",
    "logged": "logged norm",
    "coefficient": "coefficient",
    "grads": "worst gradient error",
}


class Cell(NamedTuple):
    """One value of one layout, and how it compares with one device's."""

    value: float | None
    grade: str
    """The comparison in words: "bitwise", a number of ulps, or "different"."""
    differs: bool


@dataclass(frozen=True)
class Row:
    """One layout's values for one set of logical gradients."""

    placement: str
    result: Result
    cells: dict[str, Cell]
    """Empty where the case gave no values."""


@dataclass(frozen=True)
class Table:
    """Every layout's values for one set of logical gradients, with one device's norm and coefficient."""

    title: str
    norm: float | None
    coefficient: float | None
    rows: list[Row]


def _cell(value: float | None, check: CheckRecord | None) -> Cell:
    if check is None:
        return Cell(value, "not checked", differs=False)
    if check.grade == BITWISE:
        return Cell(value, "bitwise", differs=False)
    if check.grade != BOUNDED:
        return Cell(value, "different", differs=True)
    if check.ulps and math.isfinite(check.ulps):
        return Cell(value, f"{math.ceil(check.ulps):,} ulp", differs=False)
    return Cell(value, "within bound", differs=False)


def furthest(values: Sequence[float | None], expected: float | None) -> float | None:
    """Return the value that is furthest from the expected one."""

    def distance(value: float) -> float:
        return math.inf if math.isnan(value) else abs(value - (expected or 0))

    return max((value for value in values if value is not None), key=distance, default=None)


def _expected(result: Result) -> Mapping[str, float | None]:
    """Return one device's value for each column."""
    if result.suite == "trained":
        return {name: check.due for name, check in result.first_step.items()}
    expected = result.expected or ExpectedRecord()
    return {"norm": expected.norm, "logged": expected.norm, "coefficient": expected.coefficient}


def _row(placement: str, result: Result) -> Row:
    if not result.checks:
        return Row(placement, result, {})
    checks, expected = result.checks, _expected(result)
    values = {"norm": result.norms, "logged": result.logged, "coefficient": result.coefficients}
    if result.suite == "trained":
        checks = result.first_step
        values = {name: checks.get(name, CheckRecord()).values for name in values}
    shown = {name: furthest(numbers, expected.get(name)) for name, numbers in values.items()}
    shown["grads"] = checks.get("grads", CheckRecord()).error
    return Row(placement, result, {name: _cell(value, checks.get(name)) for name, value in shown.items()})


def tables(group: tally.Group) -> list[Table]:
    """Return one table for each set of logical gradients. A cell shows the rank furthest from one device."""
    sets: dict[tuple[str, str, str], list[Row]] = {}
    for result in group.results:
        if result.suite in ("parity", "trained"):
            gradients, _, placement = result.variant.partition("+")
            label = f"{result.layout} ({placement.replace('+', ', ')})" if placement else result.layout
            gradients = f"trained {gradients}, first step" if result.suite == "trained" else f"planted {gradients}"
            sets.setdefault((gradients, result.dtype, result.norm), []).append(_row(label, result))
    found = []
    for key in sorted(sets, key=lambda key: (key[0], key[1] != "fp32", key[1], tally.norm_order(key[2]))):
        rows = sorted(sets[key], key=lambda row: (tally.layout_order(row.result.layout), row.placement))
        expected = next((_expected(row.result) for row in rows if row.cells), {})
        title = f"{key[0]}, {tally.norm_title(key[2])}, {key[1]}"
        found.append(Table(title, expected.get("norm"), expected.get("coefficient"), rows))
    return found
