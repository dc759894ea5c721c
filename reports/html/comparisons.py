"""The page's data on cross-placement parity. Agreement is decided here, and the page only looks it up."""

from typing import Any

from clipcheck.core.results import Result
from clipcheck.reports import parity, tally
from clipcheck.reports.parity import words
from clipcheck.reports.parity.columns import Column
from clipcheck.reports.parity.figures import AGREEMENTS, GRADIENTS, LEVELS, Agreement, Figure, Quantity

VOCABULARY = {"quantities": list(Quantity), "gradients": GRADIENTS, "agreements": AGREEMENTS, "levels": LEVELS}


def three_digits(value: float) -> float:
    """Round to the digits that are shown, since the other fourteen would be most of the page."""
    return float(f"{value:.3g}")


def _figure(figure: Figure | None) -> list[Any] | None:
    """Return the fields in the order that `figureOf` in figures.js reads them."""
    if figure is None:
        return None
    offset = figure.factor - 1
    return [
        AGREEMENTS.index(figure.versus),
        figure.classes,
        figure.value,
        offset if figure.versus == Agreement.DIFFERENT else three_digits(offset),
        three_digits(figure.rest),
        float(f"{figure.bound:.2g}"),
        [int(flag) for flag in (figure.copies_differ, figure.is_reference, figure.is_multiple)],
        *([three_digits(figure.copies_error)] if figure.copies_error else []),
    ]


def steps_of(result: Result) -> list[list[float | None]]:
    """Return each step's number, norm and logged norm, and the reference's norm."""
    return [[step.number or at, step.norm, step.logged, step.due_norm] for at, step in enumerate(result.steps, 1)]


def _column(table: parity.ParityTable, column: Column, names: dict[Quantity, list[str]]) -> dict[str, Any]:
    steps = steps_of(column.result) if column.result and column is not table.reference else []
    return {
        "label": column.label,
        "id": column.result.id if column.result else None,
        "figures": [_figure(column.figures.get(quantity)) for quantity in Quantity] if column.figures else None,
        "params": {
            quantity: [_figure(by_name.get(name)) for name in names[quantity]]
            for quantity, by_name in column.params.items()
        },
        "steps": steps if table.share_gradients else [[*step[:3], None] for step in steps],
        "sentences": words.sentences(table, column) if column.figures else [],
    }


def _table(table: parity.ParityTable) -> dict[str, Any]:
    columns = [table.reference, *table.columns]
    numbers = {column: number for number, column in enumerate(columns)}
    names = {quantity: table.names(quantity) for quantity in GRADIENTS}
    return {
        "title": table.title,
        "shared": table.share_gradients,
        "baseline": numbers[table.baseline],
        "wrong": [column.label for column in table.wrong],
        "notes": list(words.notes(table)),
        "rows": [[numbers[column] for column in row] for row in table.rows],
        "names": {quantity: [[parity.layer_of(name), name] for name in params] for quantity, params in names.items()},
        "columns": [_column(table, column, names) for column in columns],
    }


def comparisons_of(group: tally.ImplResults) -> list[dict[str, Any]]:
    """Return every set of gradients that gave values on some layout. The reference is each one's first column."""
    return [_table(table) for table in parity.tables(group) if table.with_values]
