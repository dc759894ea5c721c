"""Cross-placement parity: the cases that had the same logical gradients, side by side."""

import itertools
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from clipcheck.core.results import RECORDED, Result
from clipcheck.core.verdict import CheckName
from clipcheck.reports import tally
from clipcheck.reports.parity.columns import Column, column_of, numbers_of
from clipcheck.reports.parity.figures import GRADIENTS, Agreement, Figure, Quantity, classify

ONE_DEVICE = "one device"


@dataclass(frozen=True)
class ParityTable:
    """The results of one implementation on one set of gradients."""

    title: str
    reference: Column
    columns: list[Column]
    share_gradients: bool = True
    """Audits need not, and nor need jobs that have no reference. Each is then set against its own true values."""

    @property
    def with_values(self) -> list[Column]:
        """The columns whose cases gave values."""
        return [column for column in self.columns if column.figures]

    @property
    def wrong(self) -> list[Column]:
        """The columns that differ from the reference, or whose cases fail in what the table does not show."""
        return [column for column in self.columns if column.differs or column.fails_elsewhere]

    @property
    def baseline(self) -> Column:
        """What the others are set against, unless the reader chooses: the smallest right layout, or the reference."""
        wrong = self.wrong
        right = [column for column in self.with_values if column not in wrong]
        is_of_suite = self.share_gradients and self.reference.label == ONE_DEVICE
        return right[0] if is_of_suite and right and len(self.with_values) > 1 else self.reference

    @property
    def rows(self) -> list[list[Column]]:
        """The columns with values, of which those that are equal in every bit stand together."""
        rows: dict[Hashable, list[Column]] = {}
        for column in self.with_values:
            key = tuple((name, figure.classes, figure.versus) for name, figure in column.figures.items())
            rows.setdefault(key if self.share_gradients else column, []).append(column)
        return list(rows.values())

    def names(self, quantity: Quantity) -> list[str]:
        """Return the parameters in the order of the model. An audit lists the worst first, so its names are sorted."""
        names = list(dict.fromkeys(name for column in self.columns for name in column.params.get(quantity, ())))
        is_audit = any(column.result and column.result.suite == "audit" for column in self.columns)
        return sorted(names, key=tally.natural_order) if is_audit else names


def layer_of(name: str) -> str:
    """Return a parameter's layer: its name up to the first number in it, or else its module."""
    numbered = re.match(r"((?:[^.]*\.)*?\d+)\.", name)
    return numbered[1] if numbered else name.rpartition(".")[0] or name


def tables(group: tally.ImplResults) -> list[ParityTable]:
    """Return one table for each set of logical gradients."""
    return group.once(_tables)


def _tables(group: tally.ImplResults) -> list[ParityTable]:
    all_tables = [*_of_suite(group.results), *_of_jobs(group.results), *_of_audits(group.results)]
    for table in all_tables:
        _classify(table)
    return all_tables


def _label(result: Result, remark: str) -> str:
    return f"{result.layout} ({remark})" if remark else result.layout


def _by_layout(columns: Sequence[Column]) -> list[Column]:
    return sorted(columns, key=lambda column: (tally.layout_order(column.label.partition(" ")[0]), column.label))


def _of_suite(results: Sequence[Result]) -> Iterator[ParityTable]:
    sets: dict[tuple[str, str, str], list[Column]] = {}
    for result in results:
        if result.suite in ("parity", "trained"):
            gradients, _, method = result.variant.partition("+")
            gradients = f"trained {gradients}, first step" if result.suite == "trained" else f"planted {gradients}"
            column = column_of(_label(result, method.replace("+", ", ")), result)
            sets.setdefault((gradients, result.dtype, result.norm), []).append(column)
    for key in sorted(sets, key=lambda key: (key[0], key[1] != "fp32", key[1], tally.norm_order(key[2]))):
        title = f"{key[0]}, {tally.norm_title(key[2])}, {key[1]}"
        for number, columns in enumerate(_with_one_reference(_by_layout(sets[key])), 1):
            yield ParityTable(
                f"{title} (size {number})" if number > 1 else title, _reference(ONE_DEVICE, columns), columns
            )


def _expected(column: Column) -> dict[Quantity, float]:
    numbers = numbers_of(column.result) if column.result else {}
    return {quantity: check.due for quantity, check in numbers.items() if check.due is not None}


def _with_one_reference(columns: Sequence[Column]) -> list[list[Column]]:
    """A model or a batch grows where a layout could not split it. One device then has other gradients too."""
    parts: list[tuple[float | None, list[Column]]] = []
    for column in sorted(columns, key=lambda column: Quantity.NORM not in _expected(column)):
        norm = _expected(column).get(Quantity.NORM)
        for theirs, part in parts:
            if norm is None or theirs is None or math.isclose(norm, theirs, rel_tol=1e-9):
                part.append(column)
                break
        else:
            parts.append((norm, [column]))
    return [_by_layout(part) for _, part in parts]


def _reference(label: str, columns: Sequence[Column], result: Result | None = None) -> Column:
    """Return the column of what the others were judged against."""

    def figure(value: float | None = None) -> Figure:
        return Figure(Agreement.BITWISE, value=value, is_reference=True)

    values = {quantity: due for column in reversed(columns) for quantity, due in _expected(column).items()}
    if result is not None and CheckName.LOGGED in result.failed:
        values.pop(Quantity.LOGGED, None)  # the others were judged against its norm, which is not what it logs
    params = {q: {name: figure() for column in columns for name in column.params.get(q, ())} for q in GRADIENTS}
    present = {quantity for column in columns for quantity in column.figures}
    figures = {q: figure(values.get(q)) for q in Quantity if q in values or (q in GRADIENTS and q in present)}
    return Column(label, result, figures, params)


def _alone(title: str, columns: list[Column]) -> ParityTable:
    reference = _reference("its own true values", columns)
    for figure in reference.figures.values():
        figure.value = None
    return ParityTable(title, reference, columns, share_gradients=False)


def _of_jobs(results: Sequence[Result]) -> Iterator[ParityTable]:
    """A job shows the first step at which it fails, so jobs with one reference may need several tables."""
    jobs = {result.layout: result for result in results if result.suite == RECORDED}
    compared = [job for job in jobs.values() if (job.reference and CheckName.SYNCED in job.checks) or job.before]
    by_step = sorted(compared, key=lambda job: (job.reference, job.step))
    for (name, step), members in itertools.groupby(by_step, lambda job: (job.reference, job.step)):
        columns = [column_of(job.layout, job) for job in members]
        _share_derived_numbers(columns)
        yield ParityTable(f"recorded step {step}, against {name}", _reference(name, columns, jobs.get(name)), columns)
    guides = {job.reference for job in compared if job.reference in jobs and not jobs[job.reference].failed}
    alone = [column_of(job.layout, job) for job in jobs.values() if job not in compared and job.layout not in guides]
    if any(column.figures for column in alone):
        yield _alone("recorded, each job by itself", alone)


def _share_derived_numbers(columns: Sequence[Column]) -> None:
    """A job's coefficient, and a norm that it does not show, come from sums whose last bits depend on the sharding.

    Where two jobs have gradients with equal bits, those numbers are equal too.
    """
    first: dict[Hashable, Figure] = {}
    for column in columns:
        before, after = (column.figures.get(quantity, Figure(Agreement.UNKNOWN)).bits for quantity in GRADIENTS)
        sources = {Quantity.COEFFICIENT: (before, after)}
        if Quantity.LOGGED not in column.figures:
            sources[Quantity.NORM] = (before, before)
        for quantity, bits in sources.items():
            if None not in bits and quantity in column.figures:
                column.figures[quantity] = first.setdefault((quantity, bits), column.figures[quantity])


def _of_audits(results: Sequence[Result]) -> Iterator[ParityTable]:
    sets: dict[tuple[str, str], list[Column]] = {}
    for result in results:
        if result.suite == "audit":
            label = _label(result, "" if result.variant == "job" else result.variant)
            sets.setdefault((result.norm, result.dtype), []).append(column_of(label, result))
    for (norm, dtype), columns in sets.items():
        yield _alone(f"audits, {tally.norm_title(norm)}, {dtype}", _by_layout(columns))


def _classify(table: ParityTable) -> None:
    for quantity in Quantity:
        columns = [column for column in table.columns if quantity in column.figures]
        classify([column.figures[quantity] for column in columns])
        if quantity in GRADIENTS:
            for name in table.names(quantity):
                classify([by_name[name] for column in columns if name in (by_name := column.params.get(quantity, {}))])
            _follow_parameters([column for column in columns if quantity in column.params], quantity)


def _follow_parameters(columns: Sequence[Column], quantity: Quantity) -> None:
    """Wrong gradients share a class only if each parameter does, so that a table says what its heat map shows."""
    numbers: dict[Hashable, int] = {}
    for column in columns:
        whole, params = column.figures[quantity], column.params[quantity]
        if any(figure.versus == Agreement.DIFFERENT for figure in params.values()):
            keys = [frozenset((name, figure.classes[level]) for name, figure in params.items()) for level in (1, 2)]
            whole.classes = (whole.classes[0], *(numbers.setdefault(key, -1 - len(numbers)) for key in keys))
