"""Cross-placement parity: for the same logical gradients, each layout beside the single device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clipcheck.reports import tally
from clipcheck.reports.results import Result

COLUMNS = {
    "norm": "norm",
    "logged": "logged norm",
    "coefficient": "coefficient",
    "grads": "worst gradient error",
}


class Cell(NamedTuple):
    value: float | None
    grade: str
    """"bitwise", so many "ulp", or "different"."""


@dataclass(frozen=True)
class Row:
    placement: str
    result: Result
    cells: dict[str, Cell]
    """Empty where the case gave no values."""


@dataclass(frozen=True)
class Table:
    title: str
    norm: float | None
    coefficient: float | None
    rows: list[Row]


def grade(result: Result, name: str) -> str:
    check = result.checks.get(name)
    if check is None:
        return "not checked"
    if check.get("grade") != "within bound":
        return "bitwise" if check.get("grade") == "bitwise" else "different"
    ulps = check.get("ulps") or 0
    return f"{math.ceil(ulps):,} ulp" if math.isfinite(ulps) and ulps else "within bound"


def _furthest(values: Sequence[float | None], due: float | None) -> float | None:
    numbers = [value for value in values if value is not None]
    return max(numbers, key=lambda value: abs(value - (due or 0)) if value == value else math.inf, default=None)


def _row(placement: str, result: Result) -> Row:
    if not result.checks:
        return Row(placement, result, {})
    norm, coefficient = result.expected.get("norm"), result.expected.get("coefficient")
    values = {
        "norm": _furthest(result.norms, norm),
        "logged": _furthest(result.logged, norm),
        "coefficient": _furthest(result.coefficients, coefficient),
        "grads": result.checks.get("grads", {}).get("error"),
    }
    return Row(placement, result, {name: Cell(value, grade(result, name)) for name, value in values.items()})


def tables(group: tally.Group) -> list[Table]:
    """One table for each set of logical gradients. A cell shows the rank furthest from the single device."""
    sets: dict[tuple[str, str, str], list[Row]] = {}
    for result in group.results:
        if result.suite == "parity":
            gradients, _, placement = result.variant.partition("+")
            label = f"{result.layout} ({placement})" if placement else result.layout
            sets.setdefault((gradients, result.dtype, result.norm), []).append(_row(label, result))
    found = []
    for key in sorted(sets, key=lambda key: (key[0], key[1] != "fp32", key[1], tally.norm_order(key[2]))):
        rows = sorted(sets[key], key=lambda row: (tally.layout_order(row.result.layout), row.placement))
        expected = next((row.result.expected for row in rows if row.result.expected), {})
        title = f"{tally.norm_title(key[2])}, {key[1]}, {key[0]}"
        found.append(Table(title, expected.get("norm"), expected.get("coefficient"), rows))
    return found
