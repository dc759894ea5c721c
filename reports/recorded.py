"""The parameter × layout table of recorded jobs: one column for each job, the reference first."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from clipcheck.core.floats import furthest
from clipcheck.core.results import RECORDED, CheckRecord, ParamRecord, Result
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, CheckName
from clipcheck.reports import tally
from clipcheck.reports.summary_text import plural

_VALUES = {CheckName.NORM: "norm", CheckName.LOGGED: "logged norm", CheckName.COEFFICIENT: "coefficient"}
_OUTCOMES = {"skip": "NOT JUDGED", "fail": "FAIL"}


class Cell(NamedTuple):
    """What is shown of one job in one row."""

    text: str
    mood: Literal["", "wrong", "unjudged"] = ""
    error: float = 0.0


class JobsRow(NamedTuple):
    """One quantity or parameter."""

    label: str
    cells: list[Cell]

    @property
    def is_wrong(self) -> bool:
        """Whether any job has it wrong."""
        return any(cell.mood == "wrong" for cell in self.cells)


class JobsTable(NamedTuple):
    """The rows about whole jobs, and one for each parameter."""

    results: list[Result]
    summary: list[JobsRow]
    params: list[JobsRow]

    @property
    def about_jobs(self) -> list[JobsRow]:
        """The rows that hold no figure, for a view that compares the figures elsewhere."""
        return [row for row in self.summary if row.label in ("verdict", "ranks", "step")]

    def rows(self, most_params: int) -> list[JobsRow]:
        """Return all the rows. Past a number of parameters, the wrong ones come first, and one row has the others."""
        if len(self.params) <= most_params:
            return [*self.summary, *self.params]
        wrong = sorted(
            (row for row in self.params if row.is_wrong), key=lambda row: -float(f"{_worst(row.cells).error:.3g}")
        )
        rows = wrong[: most_params - 2]
        for rest in (wrong[len(rows) :], [row for row in self.params if not row.is_wrong]):
            if rest:
                label = f"worst of {plural(len(rest), 'more parameter' if rows else 'parameter')}"
                rows.append(
                    JobsRow(label, [_worst(column) for column in zip(*(row.cells for row in rest), strict=True)])
                )
        return [*self.summary, *rows]

    @property
    def notes(self) -> list[str]:
        """What was and was not judged. A note that several jobs share is given once."""
        names: dict[str, list[str]] = {}
        for result in self.results:
            for note in [*result.notes, *(() if result.known else result.not_judged)]:
                names.setdefault(note, []).append(result.layout)
        return [f"{', '.join(jobs)}: {note}" for note, jobs in names.items()]

    @property
    def gaps(self) -> list[str]:
        """For each job that was not judged in full, why not, and the next step."""
        lines = []
        for result in self.results:
            if result.is_unjudged_job:
                why = " ".join(result.not_judged or (result.reason, result.unlock))
                lines.append(f"{result.layout}: NOT JUDGED. {why}")
        return lines


def _worst(cells: Sequence[Cell]) -> Cell:
    """A mere norm has a negative error, and stands for no other row."""
    cell = max(cells, key=lambda cell: (cell.mood == "wrong", cell.mood == "unjudged", cell.error))
    return cell if cell.error >= 0 else Cell("")


def _graded(text: str, check: CheckRecord, is_compared: bool) -> Cell:
    if check.grade == OUTSIDE:
        return Cell(f"{text} WRONG".strip(), "wrong")
    return Cell(f"{text} {check.grade}".strip() if is_compared else text)


def _is_compared(result: Result) -> bool:
    return CheckName.SYNCED in result.checks


def _value(result: Result, name: str) -> Cell:
    check = result.first_step.get(name)
    value = None if check is None else furthest(check.values, check.due)
    if check is None or value is None:
        return Cell("")
    if name in result.failed:
        return Cell(f"{value:.9g} WRONG", "wrong")
    return _graded(f"{value:.9g}", check, _is_compared(result))


def _clipped(result: Result) -> Cell:
    check = result.first_step.get(CheckName.GRADS)
    if check is None:
        return Cell("")
    if CheckName.GRADS in result.failed and check.grade != OUTSIDE:
        check = result.check(CheckName.GRADS)
    if not _is_compared(result) and check.grade != OUTSIDE:
        return Cell("")
    return _graded("" if check.grade == BITWISE else f"{check.error or 0:.2g}", check, True)


def _param(param: ParamRecord | None) -> Cell:
    if param is None:
        return Cell("", error=-1.0)
    error = param.reference_error or 0.0
    if param.copies_differ:
        return Cell("copies differ WRONG", "wrong", math.inf)
    if param.reference_grade == OUTSIDE:
        factor = param.reference_factor or 0.0
        is_multiple = math.isfinite(factor) and abs(factor - 1) > 0.9 * error
        return Cell(f"× {factor:.4g} WRONG" if is_multiple else f"{error:.2g} WRONG", "wrong", error)
    if param.reference_grade == BITWISE:
        return Cell(BITWISE.value)
    if param.reference_grade == BOUNDED:
        share = error / param.reference_bound if param.reference_bound else 0.0
        return Cell(f"{error:.2g} {BOUNDED}", error=max(share, math.ulp(0)))
    if param.reference_grade:
        return Cell(param.reference_grade, "unjudged")
    return Cell(f"{param.norm or 0:.4g}", error=-1.0)


def _ranks(result: Result) -> Cell:
    if not result.step:
        return Cell("")
    mesh = " × ".join(f"{axis} {size}" for axis, size in result.mesh)
    return Cell(mesh or "1")


def _outcome(result: Result) -> Cell:
    text = _OUTCOMES.get(result.outcome, result.outcome)
    return Cell(text, "wrong" if result.outcome == "fail" else "unjudged" if result.outcome == "skip" else "")


def _own_references(results: Sequence[Result]) -> list[JobsRow]:
    """Return a row for the jobs that the reference followed, if its norm was then not the one in its own column."""
    norms = [result.first_step.get(CheckName.NORM, CheckRecord()) for result in results]
    shown = norms[0].values[0] if norms and norms[0].values else None
    cells = []
    for result, norm in zip(results, norms, strict=True):
        is_other = _is_compared(result) and norm.due is not None and f"{norm.due:.6g}" != f"{shown or 0:.6g}"
        cells.append(Cell(f"{norm.due:.9g}" if is_other else ""))
    return [JobsRow("norm of the reference", cells)]


def table_of(group: tally.ImplResults) -> JobsTable:
    """Return the table of a group's recorded jobs."""
    results = [result for result in group.results if result.suite == RECORDED]
    summary = [JobsRow("ranks", list(map(_ranks, results)))]
    if len({result.step for result in results} - {0}) > 1 or any(result.step > 1 for result in results):
        summary.append(JobsRow("step", [Cell(str(result.step or "")) for result in results]))
    values = {name: JobsRow(label, [_value(result, name) for result in results]) for name, label in _VALUES.items()}
    pairs = zip(values[CheckName.LOGGED].cells, values[CheckName.NORM].cells, strict=True)
    if all(logged == norm or not logged.text for logged, norm in pairs):
        del values[CheckName.LOGGED]
    summary += [*_own_references(results), *values.values(), JobsRow("clipped gradients", list(map(_clipped, results)))]
    summary = [
        JobsRow("verdict", list(map(_outcome, results))),
        *(row for row in summary if any(map(_has_text, row.cells))),
    ]
    by_name = [{param.name: param for param in result.params} for result in results]
    names = dict.fromkeys(name for params in by_name for name in params)
    return JobsTable(
        results, summary, [JobsRow(name, [_param(params.get(name)) for params in by_name]) for name in names]
    )


def _has_text(cell: Cell) -> bool:
    return bool(cell.text)
