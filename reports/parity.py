"""Cross-placement parity: for the same logical gradients, each layout beside the single device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from clipcheck.core.results import Result
from clipcheck.reports import tally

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


def grade(check: Mapping[str, Any] | None) -> str:
    if check is None:
        return "not checked"
    if check.get("grade") != "within bound":
        return "bitwise" if check.get("grade") == "bitwise" else "different"
    ulps = check.get("ulps") or 0
    return f"{math.ceil(ulps):,} ulp" if math.isfinite(ulps) and ulps else "within bound"


def _furthest(values: Sequence[Any], due: float | None) -> float | None:
    numbers = [float(value) for value in values if value is not None]
    return max(numbers, key=lambda value: abs(value - (due or 0)) if value == value else math.inf, default=None)


def _due(result: Result) -> Mapping[str, float | None]:
    if result.suite != "trained":
        return {**result.expected, "logged": result.expected.get("norm")}
    return {name: check.get("due") for name, check in result.first_step.items()}


def _row(placement: str, result: Result) -> Row:
    if not result.checks:
        return Row(placement, result, {})
    checks, due = result.checks, _due(result)
    values = {"norm": result.norms, "logged": result.logged, "coefficient": result.coefficients}
    if result.suite == "trained":
        checks = result.first_step
        values = {name: checks.get(name, {}).get("values", ()) for name in values}
    shown = {name: _furthest(numbers, due.get(name)) for name, numbers in values.items()}
    shown["grads"] = checks.get("grads", {}).get("error")
    return Row(placement, result, {name: Cell(value, grade(checks.get(name))) for name, value in shown.items()})


def tables(group: tally.Group) -> list[Table]:
    """One table for each set of logical gradients. A cell shows the rank furthest from the single device."""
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
        expected = next((_due(row.result) for row in rows if row.cells), {})
        title = f"{key[0]}, {tally.norm_title(key[2])}, {key[1]}"
        found.append(Table(title, expected.get("norm"), expected.get("coefficient"), rows))
    return found
