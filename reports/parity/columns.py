"""Reads from one result the figures that are compared: the clip's three numbers, and every parameter's gradient."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from clipcheck.core.floats import FORMATS, furthest, round_to
from clipcheck.core.results import BAD, RECORDED, CheckRecord, ExpectedRecord, GradientRecord, ParamRecord, Result
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, CheckName
from clipcheck.reports.parity.figures import AGREEMENTS, GRADIENTS, Agreement, Figure, Quantity
from clipcheck.reports.recorded import has_clip
from clipcheck.reports.terms import grade_in_words

_CHECKS = {
    Quantity.NORM: CheckName.NORM,
    Quantity.LOGGED: CheckName.LOGGED,
    Quantity.COEFFICIENT: CheckName.COEFFICIENT,
}
_AGREEMENTS: dict[str, Agreement] = {
    BITWISE: Agreement.BITWISE,
    Agreement.ROUNDED: Agreement.ROUNDED,
    BOUNDED: Agreement.BOUNDED,
    OUTSIDE: Agreement.DIFFERENT,
}


@dataclass(eq=False)
class Column:
    """What one layout gave, or the reference. It has no figures if its case gave no values."""

    label: str
    result: Result | None = None
    figures: dict[Quantity, Figure] = field(default_factory=dict)
    params: dict[Quantity, dict[str, Figure]] = field(default_factory=dict)
    """Before the clip and after it, each parameter's gradient."""

    @property
    def differs(self) -> bool:
        """Whether some figure differs from the reference's."""
        return any(figure.versus == Agreement.DIFFERENT for figure in self.figures.values())

    @property
    def fails_elsewhere(self) -> bool:
        """Whether its figures agree and its case fails all the same, as in a later step."""
        return bool(self.figures) and not self.differs and self.result is not None and self.result.status in BAD


def numbers_of(result: Result) -> dict[Quantity, CheckRecord]:
    """Return the check of each number against the reference, with the ranks' `values` and the one that is `due`."""
    if result.suite in ("trained", RECORDED):
        return {quantity: result.first_step[name] for quantity, name in _CHECKS.items() if name in result.first_step}
    expected = result.expected or ExpectedRecord()
    seen = {
        Quantity.NORM: (result.norms, expected.norm),
        Quantity.LOGGED: (result.logged, expected.norm),
        Quantity.COEFFICIENT: (result.coefficients, expected.coefficient),
    }
    return {
        quantity: replace(result.checks[_CHECKS[quantity]], values=values, due=due)
        for quantity, (values, due) in seen.items()
        if _CHECKS[quantity] in result.checks
    }


def column_of(label: str, result: Result) -> Column:
    """Return the figures of one result. They are not classified yet."""
    column = Column(label, result)
    for quantity, check in numbers_of(result).items():
        if figure := _number(result, quantity, check):
            column.figures[quantity] = figure
    for quantity, records in zip(GRADIENTS, (result.before, result.after), strict=True):
        if records:
            column.params[quantity] = {record.name: _gradient(record) for record in records}
        elif result.suite in ("audit", RECORDED) and (listed := _listed(result, quantity)):
            column.params[quantity] = listed
        if figure := _all_gradients(column.params.get(quantity, {}), _gradients_check(result, quantity)):
            column.figures[quantity] = figure
    if result.suite == RECORDED and result.before and not has_clip(result):
        column.params.pop(Quantity.AFTER, None)
        for quantity in (Quantity.COEFFICIENT, Quantity.AFTER):
            column.figures.pop(quantity, None)
    return column


def _dtype(result: Result) -> str | None:
    """Return the dtype in which the clip works. Under 16-bit training, synchronised gradients are fp32."""
    if result.suite == "trained" and result.dtype != "fp64":
        return "fp32"
    return result.dtype if result.dtype in FORMATS and result.suite != RECORDED else None


def _number(result: Result, quantity: Quantity, check: CheckRecord) -> Figure | None:
    value, due, dtype = furthest(check.values, check.due), check.due, _dtype(result)
    values = {repr(reading) for reading in check.values if reading is not None or quantity != Quantity.COEFFICIENT}
    if value is None:
        return Figure(Agreement.DIFFERENT, factor=math.nan) if check.grade == OUTSIDE else None
    if quantity == Quantity.COEFFICIENT and check.grade != OUTSIDE:
        # Each rank's reading is off by the rounding of one element, so the readings are not the bits that it used.
        if grade_in_words(check) == BITWISE and due is not None:
            value = due
        elif result.coefficient is not None:
            value = result.coefficient
        elif dtype:
            value = float(round_to(value, dtype))
        values = {repr(value)}
    if due is None or not check.grade:
        return Figure(Agreement.UNKNOWN, value=value)
    if check.grade == OUTSIDE:
        versus = Agreement.DIFFERENT
    elif values == {repr(due)}:
        versus = Agreement.BITWISE
    elif dtype and round_to(value, dtype) == round_to(due, dtype):
        versus = Agreement.ROUNDED
    else:
        versus = Agreement.BOUNDED
    factor = 1.0 if value == due else value / due if due else math.inf
    ranks_differ = _ranks_differ(check) if quantity == Quantity.COEFFICIENT else len(values) > 1
    return Figure(
        versus,
        sys.intern(" ".join(sorted(values))),
        value,
        factor,
        bound=check.bound or 0.0,
        copies_differ=ranks_differ,
    )


def _ranks_differ(coefficient: CheckRecord) -> bool:
    """Readings of one coefficient can be a rounding apart."""
    values = [value for value in coefficient.values if value is not None and math.isfinite(value)]
    return bool(values) and max(values) - min(values) > 2 * (coefficient.bound or 0.0) * max(map(abs, values))


def _gradient(record: GradientRecord) -> Figure:
    versus = Agreement.DIFFERENT if record.copies_differ else _AGREEMENTS.get(record.grade, Agreement.UNKNOWN)
    return Figure(
        versus,
        record.digest or None,
        factor=record.factor,
        rest=record.rest,
        bound=record.bound,
        copies_differ=record.copies_differ,
        copies_error=record.copies_error,
    )


def _listed(result: Result, quantity: Quantity) -> dict[str, Figure]:
    """An audit, and a job that has no reference, list every parameter without the figures of a whole gradient."""
    read = _listed_before if quantity == Quantity.BEFORE else _listed_after
    return {param.name: figure for param in result.params if (figure := read(result, param))}


def _is_wrong_before(result: Result, param: ParamRecord) -> bool:
    """A parameter's `error` and `ranks` are those of the first check that it fails."""
    if param.reference_grade:
        return param.reference_grade == OUTSIDE
    return CheckName.SYNCED in result.failed and bool(param.ranks) and param.error == param.reference_error


def _listed_before(result: Result, param: ParamRecord) -> Figure | None:
    if param.copies_differ:
        return Figure(Agreement.DIFFERENT, copies_differ=True, copies_error=param.copies_error)
    if param.reference_grade == BITWISE:
        return Figure(Agreement.BITWISE)
    if param.reference_error is None or param.reference_grade == "norm only":
        return None if param.norm is None else Figure(Agreement.UNKNOWN, value=param.norm)
    bound = param.reference_bound or result.check(CheckName.SYNCED).bound
    return _at_distance(_is_wrong_before(result, param), param.reference_error, param.reference_factor, bound)


def _listed_after(result: Result, param: ParamRecord) -> Figure | None:
    if param.error is None or CheckName.GRADS not in result.checks or _is_wrong_before(result, param):
        return None
    coefficient = result.expected.coefficient if result.expected else None
    factor = param.factor / coefficient if param.factor is not None and coefficient else None
    return _at_distance(bool(param.ranks), param.error, factor, result.check(CheckName.GRADS).bound)


def _at_distance(is_wrong: bool, error: float, factor: float | None, bound: float | None) -> Figure:
    if factor is None or not abs(factor - 1) <= 1.01 * error:
        factor = 1.0
    rest = math.sqrt(max((error - factor + 1) * (error + factor - 1), 0.0))
    return Figure(Agreement.DIFFERENT if is_wrong else Agreement.BOUNDED, factor=factor, rest=rest, bound=bound or 0.0)


def _gradients_check(result: Result, quantity: Quantity) -> CheckRecord | None:
    """Return the check of just these gradients, if there is one. `synced` in training is the worst over all steps."""
    if quantity == Quantity.BEFORE:
        return None
    checks: Mapping[str, CheckRecord] = result.first_step if result.suite in ("trained", RECORDED) else result.checks
    return checks.get(CheckName.GRADS)


def _all_gradients(params: Mapping[str, Figure], check: CheckRecord | None) -> Figure | None:
    """Sum up the parameters. The check can also fail on a gradient that the reference does not have."""
    figures = list(params.values())
    of_check = None if check is None else _AGREEMENTS.get(grade_in_words(check))
    if not figures:
        if check is None or of_check is None:
            return None
        rest = math.inf if of_check == Agreement.DIFFERENT else check.error or 0.0
        return Figure(of_check, rest=rest, bound=check.bound or 0.0)
    versus = max((figure.versus for figure in figures), key=AGREEMENTS.index)
    if of_check == Agreement.DIFFERENT and versus != of_check:
        return Figure(of_check, rest=math.inf)
    if of_check == Agreement.ROUNDED and versus == Agreement.BOUNDED:
        versus = of_check
    has_bits = all(figure.bits is not None for figure in figures)
    factor, rest = _common_factor(figures)
    return Figure(
        versus,
        frozenset((name, figure.bits) for name, figure in params.items()) if has_bits else None,
        factor=factor,
        rest=rest,
        bound=min(figure.bound for figure in figures),
        copies_differ=any(figure.copies_differ for figure in figures),
    )


def _common_factor(figures: Sequence[Figure]) -> tuple[float, float]:
    """Return the median factor, and the most that it leaves of any gradient beyond that gradient's own bound."""
    factors = sorted(figure.factor for figure in figures if math.isfinite(figure.factor))
    if len(factors) < len(figures):
        return math.nan, math.inf
    factor = factors[len(factors) // 2]
    rests = (math.hypot(figure.factor - factor, figure.rest) - figure.bound * abs(factor) for figure in figures)
    return factor, max(0.0, *rests)
