"""Cross-placement parity in brief, for a pull request: sentences, and tables only where something differs."""

from collections.abc import Iterator, Sequence

from clipcheck.reports import parity, tally, terms
from clipcheck.reports.cause_text.phrases import listed
from clipcheck.reports.markdown.syntax import folded, glossary, prose, table, text
from clipcheck.reports.parity import words
from clipcheck.reports.parity.columns import Column
from clipcheck.reports.parity.figures import GRADIENTS, Agreement, Figure, Quantity, agreement
from clipcheck.reports.summary_text import plural

MOST_IN_FULL = 5
"""This many sets of gradients get tables, for each implementation."""
MOST_ROWS, MOST_COLUMNS = 12, 6


def blocks(groups: Sequence[tally.ImplResults]) -> Iterator[str]:
    """Yield the whole section, or nothing if no implementation has anything to compare."""
    telling = [(group, tables) for group in groups if (tables := list(filter(_is_telling, parity.tables(group))))]
    if not telling:
        return
    telling.sort(key=lambda pair: not any(comparison.wrong for comparison in pair[1]))
    yield "## Cross-placement parity"
    yield "The same logical gradients on different layouts. A ratio is a layout's value over the baseline's."
    body = list(_implementations(telling, names_them=len(groups) > 1))
    yield glossary({term: meaning for term, meaning in terms.GRADES.items() if any(term in block for block in body)})
    yield from body


def _implementations(
    telling: Sequence[tuple[tally.ImplResults, list[parity.ParityTable]]], names_them: bool
) -> Iterator[str]:
    for group, tables in telling:
        if names_them:
            yield f"### {text(group.label)}"
        tables.sort(key=lambda comparison: (-len(comparison.wrong), -len(comparison.with_values)))
        in_full = [comparison for comparison in tables if comparison.wrong][:MOST_IN_FULL] or tables[:1]
        for number, comparison in enumerate(in_full):
            yield folded(
                _title(comparison), "\n\n".join(_in_full(comparison)), is_open=number == 0 and len(telling) <= 2
            )
        if others := [comparison for comparison in tables if comparison not in in_full]:
            lines = (f"- **{text(_title(comparison))}.** {prose(_sentences(comparison))}" for comparison in others)
            yield folded(f"{plural(len(others), 'more set')} of gradients", "\n".join(lines))


def _is_telling(comparison: parity.ParityTable) -> bool:
    """A right case of the suite that ran on only one layout has nothing to add to the counts."""
    is_of_suite = comparison.reference.label == parity.ONE_DEVICE
    return bool(comparison.wrong) or len(comparison.with_values) > (1 if is_of_suite else 0)


def _title(comparison: parity.ParityTable) -> str:
    return f"{comparison.title}: {len(comparison.wrong)} wrong" if comparison.wrong else comparison.title


def _sentences(comparison: parity.ParityTable) -> str:
    return " ".join([*words.sentences(comparison, comparison.baseline), *words.notes(comparison)])


def _in_full(comparison: parity.ParityTable) -> Iterator[str]:
    baseline = comparison.baseline
    yield "\n".join(
        f"- {prose(sentence)}" for sentence in [*words.sentences(comparison, baseline), *words.notes(comparison)]
    )
    yield _quantities(comparison, baseline)
    if without := [column for column in comparison.columns if not column.figures and column.result]:
        names = [f"{column.label} ({column.result.status})" for column in without if column.result]
        yield text(f"There are no values for {listed(names, MOST_COLUMNS)}.")
    for quantity in GRADIENTS:
        yield from _by_parameter(comparison, baseline, quantity)


def _names(row: Sequence[Column], most: int) -> str:
    return text(listed([column.label for column in row], most))


def _cell(figure: Figure | None, baseline: Figure | None, cell: str) -> str:
    is_apart = agreement(figure, baseline) in (Agreement.DIFFERENT, Agreement.BOTH_WRONG)
    return f"**{text(cell)}**" if is_apart else text(cell)


def _quantities(comparison: parity.ParityTable, baseline: Column) -> str:
    """Layouts that are equal in every bit share a row."""
    quantities = [quantity for quantity in Quantity if any(quantity in column.figures for column in comparison.columns)]
    rows = []
    for row in [[comparison.reference], *comparison.rows] if comparison.share_gradients else comparison.rows:
        shown = baseline if baseline in row else row[0]
        pairs = [(shown.figures.get(quantity), baseline.figures.get(quantity)) for quantity in quantities]
        rows.append([_names(row, MOST_COLUMNS), *(_cell(*pair, words.cell(*pair)) for pair in pairs)])
    return table([f"against {text(baseline.label)}", *quantities], rows)


def _by_parameter(comparison: parity.ParityTable, baseline: Column, quantity: Quantity) -> Iterator[str]:
    """Yield the parameters and layouts that differ. Those of a layer that differ alike share a row."""
    theirs, names = baseline.params.get(quantity, {}), comparison.names(quantity)

    def pair(row: Sequence[Column], name: str) -> tuple[Figure | None, Figure | None]:
        return row[0].params.get(quantity, {}).get(name), theirs.get(name)

    def differs(row: Sequence[Column], name: str) -> bool:
        return agreement(*pair(row, name)) == Agreement.DIFFERENT

    layouts = [row for row in comparison.rows if any(differs(row, name) for name in names)]
    if not layouts:
        return
    layouts, more_layouts = layouts[:MOST_COLUMNS], layouts[MOST_COLUMNS:]
    alike: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for name in names:
        if any(differs(row, name) for row in layouts):
            cells = tuple(_cell(*pair(row, name), words.gradient_cell(*pair(row, name))) for row in layouts)
            alike.setdefault(cells, {}).setdefault(parity.layer_of(name), []).append(name)
    rows = [_row(layers, cells, len(names)) for cells, layers in alike.items()]
    yield f"Parameter × layout, for the {quantity}:"
    yield table(["layer", "parameter", *(_names(row, 2) for row in layouts)], rows[:MOST_ROWS])
    agreeing = len(names) - sum(len(params) for layers in alike.values() for params in layers.values())
    remarks = [f"The other {plural(agreeing, 'parameter')} do not differ there."] if agreeing > 1 else []
    if rows[MOST_ROWS:] or more_layouts:
        remarks.append("More differ, and report.html shows them all.")
    if remarks:
        yield " ".join(remarks)


def _row(layers: dict[str, list[str]], cells: Sequence[str], total: int) -> list[str]:
    if sum(map(len, layers.values())) == total > 1:
        return ["all", f"all {total:,}", *cells]
    suffixes = dict.fromkeys(name.removeprefix(f"{layer}.") for layer, names in layers.items() for name in names)
    is_product = all(len(names) == len(suffixes) for names in layers.values())
    names = list(suffixes) if is_product else [name for names in layers.values() for name in names]
    return [text(listed(list(layers), 3)), text(listed(names, 3)), *cells]
