"""The picture of a one-run check: microbatch by rank, with the weight of each contribution."""

from typing import NamedTuple

from clipcheck.core.results import Result, WeightsRecord
from clipcheck.reports.cause_text.phrases import listed

_MOST_WORDED_RANKS = 16
"""With more, a cell has no room for its number."""
_RANKS_IN_A_HEAD = 8
_SIGNS = {"once": "", "dropped": "0", "heavy": "↑", "light": "↓", "absent": "·"}


class Head(NamedTuple):
    """The heading of one or several columns."""

    text: str
    span: int = 1


class Cell(NamedTuple):
    """One microbatch on one rank."""

    kind: str
    text: str
    title: str = ""


class Grid(NamedTuple):
    """One record, ready to be drawn."""

    caption: str
    is_dense: bool
    heads: list[Head]
    rows: list[tuple[str, list[Cell]]]


def _cell(weight: float | None, is_uneven: bool, is_dense: bool, where: str) -> Cell:
    if weight is None:
        return Cell("absent", _SIGNS["absent"])
    if not is_uneven:
        return Cell("once", "" if is_dense else "1")
    kind = "dropped" if weight == 0 else "heavy" if weight > 1 else "light"
    text = _SIGNS[kind] if is_dense or weight == 0 else f"{_SIGNS[kind]} {weight:g}"
    return Cell(kind, text, f"{where} counts {weight:g} times")


def weights_grid(record: WeightsRecord, job: Result) -> Grid:
    """Return the grid of one record of a job."""
    ranks, uneven = max(map(len, record.weights), default=0), set(record.uneven)
    is_dense = ranks > _MOST_WORDED_RANKS
    span = _RANKS_IN_A_HEAD if is_dense else 1
    heads = [Head(f"rank {rank}", min(span, ranks - rank)) for rank in range(0, ranks, span)]
    rows = []
    for row, (label, weights) in enumerate(zip(record.microbatches, record.weights, strict=False)):
        cells = []
        for rank, weight in enumerate(weights):
            cells.append(_cell(weight, (row, rank) in uneven, is_dense, f"microbatch {label} on rank {rank}"))
        rows.append((label, cells))
    names = [f"`{name}`" for name in record.parameters]
    if record.count > len(names):
        names.append(f"{record.count - len(names):,} more")
    which = f"all {record.count:,} parameters" if record.count == len(job.params) > 1 else listed(names, len(names))
    return Grid(f"{job.layout}, step {record.step}: {which}", is_dense, heads, rows)
