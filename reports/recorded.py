"""The parameter × layout table of recorded jobs: one column for each job, the reference first."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from clipcheck.core.floats import furthest
from clipcheck.core.results import RECORDED, CheckRecord, ExpectedRecord, ParamRecord, Result
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, CheckName
from clipcheck.reports import tally
from clipcheck.reports.cause_text.phrases import mesh_words, with_few_digits
from clipcheck.reports.summary_text import plural

_OUTCOMES = {"skip": "no verdict", "fail": "FAIL"}
_WHEN = re.compile(r"step \d+|in the probe")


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

    @property
    def is_telling(self) -> bool:
        """Whether there are jobs to set side by side, or a wrong figure."""
        figures = [row for row in (*self.summary, *self.params) if row.label != "verdict"]
        return len(self.results) > 1 or any(row.is_wrong for row in figures)

    def rows(self, most_params: int) -> list[JobsRow]:
        """Return the rows, with at most so many for parameters. The wrong ones come first, and one has the others."""
        params = [row for row in self.params if _worst(row.cells).text]
        if len(params) <= most_params:
            return [*self.summary, *params]
        params.sort(key=lambda row: (not row.is_wrong, -float(f"{_worst(row.cells).error:.3g}")))
        rows = [row for row in params[: most_params - 1] if row.is_wrong]
        rest = params[len(rows) :]
        label = f"worst of {plural(len(rest), 'more parameter' if rows else 'parameter')}"
        worst = [_worst(column) for column in zip(*(row.cells for row in rest), strict=True)]
        return [*self.summary, *rows, JobsRow(label, worst)]

    def _by_job(self, texts_of: Callable[[Result], Iterable[str]]) -> list[str]:
        """A text that several jobs share is given once. The steps come before the checks, and a reference last."""
        references = {result.reference for result in self.results}
        names: dict[str, list[str]] = {}
        for result in self.results:
            for text in texts_of(result):
                names.setdefault(text, []).append(result.layout)
        ordered = sorted(
            names.items(), key=lambda pair: (references.issuperset(pair[1]), pair[0].startswith("Checked:"))
        )
        return [f"{', '.join(jobs)}: {text}" if len(self.results) > 1 else text for text, jobs in ordered]

    @property
    def checked(self) -> list[str]:
        """What was checked."""
        return self._by_job(lambda result: filter(_is_a_check, result.notes))

    @property
    def caveats(self) -> list[str]:
        """What was not checked or is taken as meant, and how the jobs were run."""
        return self._by_job(lambda result: (note for note in result.notes if not _is_a_check(note)))

    @property
    def gaps(self) -> list[str]:
        """For each job that was not judged in full, why not, and the next step."""

        def gaps_of(result: Result) -> Sequence[str]:
            return result.not_judged or ([f"{result.reason} {result.unlock}"] if result.is_unjudged_job else [])

        return self._by_job(gaps_of)


def _is_a_check(note: str) -> bool:
    return note.startswith("Checked")


def _worst(cells: Sequence[Cell]) -> Cell:
    """A cell with nothing to compare has a negative error."""
    return max(cells, key=lambda cell: (cell.mood == "wrong", cell.mood == "unjudged", cell.error))


def _graded(text: str, check: CheckRecord, is_compared: bool) -> Cell:
    if check.grade == OUTSIDE:
        return Cell(f"{text} WRONG".strip(), "wrong")
    return Cell(f"{text} {check.grade}".strip() if is_compared else text)


def _is_compared(result: Result) -> bool:
    return CheckName.SYNCED in result.checks


def _when_wrong(result: Result, name: str) -> str:
    """Return words such as 'in step 2' for a check that fails, but not in the step that is shown."""
    when = _WHEN.match(result.check(name).message)
    if name not in result.failed or when is None or when[0] == f"step {result.step}":
        return ""
    return f"in {when[0].removeprefix('in ')}"


def _value(result: Result, name: str) -> Cell:
    check = result.first_step.get(name)
    value = None if check is None else furthest(check.values, check.due)
    if check is None or value is None:
        return Cell("")
    if when := _when_wrong(result, name):
        return Cell(f"{value:.6g} here, WRONG {when}", "wrong")
    if name not in result.failed:
        return _graded(f"{value:.6g}", check, _is_compared(result))
    expected = result.expected or ExpectedRecord()
    seen: Sequence[float | None] = result.logged if name == CheckName.LOGGED else result.norms
    due = expected.norm
    if name == CheckName.COEFFICIENT:  # `value` is that of the whole gradient, which may hide a few wrong shards
        seen, due = result.coefficients, expected.coefficient
    worst = furthest(seen, due)
    if worst is None or due is None:
        return Cell(f"{value:.6g} WRONG", "wrong")
    return Cell(with_few_digits(f"{worst!r} WRONG, not {due!r}"), "wrong")


def _shows_norm(result: Result) -> bool:
    return CheckName.LOGGED in result.first_step


def has_clip(result: Result) -> bool:
    """Return whether a recorded job calls a clip, or is seen to scale its gradients."""
    coefficient = result.first_step.get(CheckName.COEFFICIENT, CheckRecord())
    return result.expected is not None or any(
        value not in (1, None) for value in (*coefficient.values, coefficient.due)
    )


def _norm_rows(results: Sequence[Result]) -> list[JobsRow]:
    """Where a job returns no norm, the figure is measured here, and says nothing of the norm that the job takes."""
    returned = [_value(result, CheckName.NORM) if _shows_norm(result) else Cell("") for result in results]
    measured = [Cell("") if _shows_norm(result) else _value(result, CheckName.NORM) for result in results]
    logged = [_value(result, CheckName.LOGGED) for result in results]
    rows = [JobsRow("true norm", measured), JobsRow("returned norm", returned)]
    if any(cell.text and cell != norm for cell, norm in zip(logged, returned, strict=True)):
        rows.append(JobsRow("logged norm", logged))
    return rows


def _clipped(result: Result) -> Cell:
    check = result.first_step.get(CheckName.GRADS)
    if check is None:
        return Cell("")
    if when := _when_wrong(result, CheckName.GRADS):
        return Cell(f"WRONG {when}", "wrong")
    if CheckName.GRADS in result.failed and check.grade != OUTSIDE:
        check = result.check(CheckName.GRADS)
    if not _is_compared(result) and check.grade != OUTSIDE:
        return Cell("")
    return _graded("" if check.grade == BITWISE or not check.error else f"off by {check.error:.2g}", check, True)


def _param(param: ParamRecord | None) -> Cell:
    if param is None:
        return Cell("", error=-1.0)
    error = param.reference_error or 0.0
    if param.copies_differ:
        size = f" by {param.copies_error:.2g}" if param.copies_error else ""
        return Cell(f"copies differ{size} WRONG", "wrong", math.inf)
    if param.reference_grade == OUTSIDE:
        factor = param.reference_factor or 0.0
        is_multiple = math.isfinite(factor) and abs(factor - 1) > 0.9 * error
        return Cell(f"× {factor:.4g} WRONG" if is_multiple else f"off by {error:.2g} WRONG", "wrong", error)
    if param.reference_grade == BITWISE:
        return Cell(BITWISE.value)
    if param.reference_grade == BOUNDED:
        share = error / param.reference_bound if param.reference_bound else 0.0
        return Cell(f"off by {error:.2g} {BOUNDED}", error=max(share, math.ulp(0)))
    if param.reference_grade:
        return Cell(param.reference_grade, "unjudged")
    return Cell("", error=-1.0)


def _ranks(result: Result) -> Cell:
    return Cell(mesh_words(result.mesh) if result.step else "")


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
        cells.append(Cell(f"{norm.due:.6g}" if is_other else ""))
    return [JobsRow("reference's norm on its batch", cells)]


def table_of(group: tally.ImplResults) -> JobsTable:
    """Return the table of a group's recorded jobs."""
    results = [result for result in group.results if result.suite == RECORDED]
    summary = [JobsRow("ranks", list(map(_ranks, results)))]
    if len({result.step for result in results} - {0}) > 1 or any(result.step > 1 for result in results):
        summary.append(JobsRow("step", [Cell(str(result.step or "")) for result in results]))
    summary += [*_own_references(results), *_norm_rows(results)]
    if any(map(has_clip, results)):
        summary.append(JobsRow("coefficient", [_value(result, CheckName.COEFFICIENT) for result in results]))
        summary.append(JobsRow("clipped gradients", list(map(_clipped, results))))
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
