"""Says in sentences how layouts agree with a baseline, and words single figures."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from clipcheck.core.results import RECORDED
from clipcheck.core.verdict import CheckName
from clipcheck.reports.cause_text.phrases import capitalised, listed, some
from clipcheck.reports.parity import ParityTable
from clipcheck.reports.parity.columns import Column
from clipcheck.reports.parity.figures import AGREEMENTS, NUMBERS, Agreement, Figure, Quantity, agreement, ratio

MOST_SENTENCES = 6
_MOST_NAMED = 3
_LARGEST_NAMED_SQUARE = 64 * 64
_VERBS = {
    Agreement.BITWISE: "are bitwise equal",
    Agreement.ROUNDED: "are equal once rounded",
    Agreement.BOUNDED: "agree within the bound",
    Agreement.BOTH_WRONG: "are both wrong",
    Agreement.DIFFERENT: "differ",
}


def number(value: float | None) -> str:
    """Return a value with nine significant digits, which tell any two fp32 numbers apart."""
    return "none" if value is None else f"{value:.9g}"


def ratio_text(value: float) -> str:
    """Return a ratio such as '1.41421', or '1 + 3e-08' where six digits would hide it."""
    if value != 1 and abs(value - 1) < 1e-4:
        return f"1 {'+' if value > 1 else '-'} {abs(value - 1):.1e}"
    return f"{value:.6g}"


def factor_name(value: float, bound: float) -> str:
    """Return '2' or '√2' for a ratio that is that, or one over it, within its bound. Otherwise return nothing."""
    if not 0 < value < math.inf or not 1 / _LARGEST_NAMED_SQUARE <= value * value <= _LARGEST_NAMED_SQUARE:
        return ""
    square = max(value, 1 / value) ** 2
    whole, slack = round(square), 2 * min(max(bound, 1e-6), 0.005)
    if whole < 2 or abs(square / whole - 1) > slack or slack * whole > 0.2:
        return ""
    root = math.isqrt(whole)
    return str(root) if root * root == whole else f"√{whole}"


class _Relation(NamedTuple):
    """How one quantity on one layout stands to the baseline's."""

    agreement: Agreement
    by: str = ""
    """Words that follow "differ", such as "by √2"."""
    ratio: float | None = None

    @property
    def key(self) -> Hashable:
        """Layouts with equal keys share a sentence."""
        return self.agreement, self.by, self.ratio is None, bool(self.by) and (self.ratio or 0) > 1


def _relation(column: Column, baseline: Column, quantity: Quantity) -> _Relation:
    ours, theirs = column.figures.get(quantity), baseline.figures.get(quantity)
    grade = agreement(ours, theirs)
    if grade != Agreement.DIFFERENT or ours is None or theirs is None:
        return _Relation(grade)
    times = ratio(ours, theirs)
    if quantity in NUMBERS and (ours.copies_differ or theirs.copies_differ):
        return _Relation(grade, "from rank to rank", times)
    if times is not None:
        name = factor_name(times, ours.bound + theirs.bound)
        return _Relation(grade, f"by {name}" if name.startswith("√") else name and f"by a factor of {name}", times)
    params, others = column.params.get(quantity, {}), baseline.params.get(quantity, {})
    names = [name for name, figure in params.items() if agreement(figure, others.get(name)) == Agreement.DIFFERENT]
    if len(names) == len(params):
        return _Relation(grade, "in every parameter" if names else "")
    return _Relation(grade, f"in {some(names)}" if names else "")


def _verb(relations: Sequence[_Relation]) -> str:
    """Return words such as 'differ by √2 (ratio 1.41421)', for layouts that stand alike to the baseline."""
    first = relations[0]
    text = f"{_VERBS[first.agreement]} {first.by}".rstrip()
    ratios = sorted(relation.ratio for relation in relations if relation.ratio is not None)
    if not ratios:
        return text
    low, high = ratio_text(ratios[0]), ratio_text(ratios[-1])
    if low != high:
        return f"{text} (ratios from {low} to {high})"
    return text if text.endswith(f" of {low}") else f"{text} (ratio {low})"


def _sentence(columns: Sequence[Column], baseline: Column, relations: dict[Quantity, list[_Relation]]) -> str:
    labels = [column.label for column in columns]
    others = labels[0] if len(labels) == 1 else f"each of {listed(labels, _MOST_NAMED)}"
    subjects: dict[str, list[Quantity]] = {}
    for quantity in (Quantity.BEFORE, Quantity.AFTER, *NUMBERS):
        if relations[quantity][0].agreement != Agreement.UNKNOWN:
            subjects.setdefault(_verb(relations[quantity]), []).append(quantity)
    if not subjects:
        return f"Nothing could be compared on {baseline.label} and {others}."
    first, *rest = subjects.items()
    rest.sort(key=lambda clause: -AGREEMENTS.index(relations[clause[1][0]][0].agreement))
    clauses = [f"the {_nouns(first[1])} {first[0]} on {baseline.label} and {others}"]
    clauses += [f"their {_nouns(quantities)} {verb}" for verb, quantities in rest]
    return capitalised("; ".join(clauses)) + "."


def _nouns(quantities: Sequence[Quantity]) -> str:
    nouns = [f"{quantity}s" if quantity in NUMBERS else quantity.value for quantity in quantities]
    if Quantity.BEFORE in quantities and Quantity.AFTER in quantities:
        nouns[:2] = ["gradients"]
    return listed(nouns, len(nouns))


def sentences(table: ParityTable, baseline: Column) -> list[str]:
    """Return a sentence for each way in which layouts stand to the baseline, the furthest first."""
    if not table.share_gradients:
        return []
    alike: dict[Hashable, tuple[list[Column], dict[Quantity, list[_Relation]]]] = {}
    for row in table.rows:
        if members := [column for column in row if column is not baseline]:
            row_relations = {quantity: _relation(members[0], baseline, quantity) for quantity in Quantity}
            columns, relations = alike.setdefault(tuple(relation.key for relation in row_relations.values()), ([], {}))
            columns += members
            for quantity, relation in row_relations.items():
                relations.setdefault(quantity, []).append(relation)

    def gravity(relations: dict[Quantity, list[_Relation]]) -> list[int]:
        agreements = (same[0].agreement for same in relations.values())
        return sorted((AGREEMENTS.index(grade) for grade in agreements if grade != Agreement.UNKNOWN), reverse=True)

    parts = sorted(alike.values(), key=lambda part: gravity(part[1]), reverse=True)
    shown = parts if len(parts) <= MOST_SENTENCES else parts[: MOST_SENTENCES - 1]
    texts = [_sentence(columns, baseline, relations) for columns, relations in shown]
    if left := [column.label for columns, _ in parts[len(shown) :] for column in columns]:
        texts.append(f"The table has {listed(left, _MOST_NAMED)}.")
    return texts


def _notes_on_jobs(table: ParityTable) -> Iterator[str]:
    """A job's norm can agree with the reference's here, and still be wrong."""
    for column in table.with_values:
        if column.result is None or column.result.suite != RECORDED or Quantity.NORM not in column.figures:
            continue
        if Quantity.LOGGED not in column.figures:
            yield f"The norm that {column.label} itself takes is not compared. The one here is that of its gradients."
        elif CheckName.NORM in column.result.failed and column.figures[Quantity.NORM].versus != Agreement.DIFFERENT:
            yield f"The norm of {column.label} is wrong by its own gradients, though the figure here agrees."


def notes(table: ParityTable) -> Iterator[str]:
    """Yield what limits the comparison."""
    failing = [column for column in (table.reference, *table.columns) if column.fails_elsewhere]
    if checks := [name for column in failing if column.result for name in column.result.problems]:
        labels = listed([column.label for column in failing], _MOST_NAMED)
        yield f"These values do not show what fails on {labels}: {', '.join(dict.fromkeys(checks))}."
    yield from _notes_on_jobs(table)
    if not table.share_gradients:
        yield "Nothing says that these had the same gradients, so each is set against its own true values."
        return
    unknown = [
        column.label
        for column in table.with_values
        if (after := column.figures.get(Quantity.AFTER)) and after.bits is None and after.versus != Agreement.DIFFERENT
    ]
    if unknown:
        yield (
            f"The results do not hold the bits of every gradient on {listed(unknown, _MOST_NAMED)}. "
            "Those are never called bitwise equal to another layout's, though they may be."
        )


def cell(figure: Figure | None, baseline: Figure | None) -> str:
    """Return the words for one figure in a table, such as '62.5 (different, ratio 1.41421)'."""
    if figure is None:
        return "-"
    grade = agreement(figure, baseline)
    words = [] if figure is baseline else [grade.value]
    times = None if baseline is None else ratio(figure, baseline)
    if figure.copies_differ:
        words.append("copies differ" if figure.value is None else "ranks differ")
    if times is not None and (grade == Agreement.DIFFERENT or (figure.value is not None and times != 1)):
        words.append(f"ratio {ratio_text(times)}")
    text = ", ".join(words) or "baseline"
    return text if figure.value is None else f"{number(figure.value)} ({text})"


def gradient_cell(figure: Figure | None, baseline: Figure | None) -> str:
    """Return the words for one parameter's gradient: a factor if one explains the difference, or else its size."""
    grade = agreement(figure, baseline)
    if figure is None or baseline is None or grade != Agreement.DIFFERENT:
        return grade.value
    if figure.copies_differ:
        return f"copies differ by {figure.copies_error:.2g}" if figure.copies_error else "copies differ"
    if (times := ratio(figure, baseline)) is not None:
        return f"× {ratio_text(float(f'{times:.4g}') if abs(times - 1) > 0.01 else times)}"
    return f"off by {math.hypot(figure.factor - baseline.factor, figure.rest - baseline.rest):.2g}"
