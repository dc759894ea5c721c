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
    found = [(group, tables) for group in groups if (tables := list(filter(_is_telling, parity.tables(group))))]
    if not found:
        return
    found.sort(key=lambda pair: not any(each.wrong for each in pair[1]))
    yield "## Cross-placement parity"
    yield "The same logical gradients on different layouts. A ratio is a layout's value over the baseline's."
    body = list(_implementations(found, names_them=len(groups) > 1))
    yield glossary({term: meaning for term, meaning in terms.GRADES.items() if any(term in block for block in body)})
    yield from body


def _implementations(
    found: Sequence[tuple[tally.ImplResults, list[parity.ParityTable]]], names_them: bool
) -> Iterator[str]:
    for group, tables in found:
        if names_them:
            yield f"### {text(group.label)}"
        tables.sort(key=lambda each: (-len(each.wrong), -len(each.with_values)))
        in_full = [each for each in tables if each.wrong][:MOST_IN_FULL] or tables[:1]
        for number, each in enumerate(in_full):
            yield folded(_title(each), "\n\n".join(_in_full(each)), is_open=number == 0 and len(found) <= 2)
        if others := [each for each in tables if each not in in_full]:
            lines = (f"- **{text(_title(each))}.** {prose(_sentences(each))}" for each in others)
            yield folded(f"{plural(len(others), 'more set')} of gradients", "\n".join(lines))


def _is_telling(found: parity.ParityTable) -> bool:
    """A right case of the suite that ran on only one layout has nothing to add to the counts."""
    is_of_suite = found.reference.label == parity.ONE_DEVICE
    return bool(found.wrong) or len(found.with_values) > (1 if is_of_suite else 0)


def _title(found: parity.ParityTable) -> str:
    return f"{found.title}: {len(found.wrong)} wrong" if found.wrong else found.title


def _sentences(found: parity.ParityTable) -> str:
    return " ".join([*words.sentences(found, found.baseline), *words.notes(found)])


def _in_full(found: parity.ParityTable) -> Iterator[str]:
    baseline = found.baseline
    yield "\n".join(f"- {prose(sentence)}" for sentence in [*words.sentences(found, baseline), *words.notes(found)])
    yield _quantities(found, baseline)
    if without := [column for column in found.columns if not column.figures and column.result]:
        names = [f"{column.label} ({column.result.status})" for column in without if column.result]
        yield text(f"There are no values for {listed(names, MOST_COLUMNS)}.")
    for quantity in GRADIENTS:
        yield from _by_parameter(found, baseline, quantity)


def _names(row: Sequence[Column], most: int) -> str:
    return text(listed([column.label for column in row], most))


def _cell(figure: Figure | None, baseline: Figure | None, cell: str) -> str:
    is_apart = agreement(figure, baseline) in (Agreement.DIFFERENT, Agreement.BOTH_WRONG)
    return f"**{text(cell)}**" if is_apart else text(cell)


def _quantities(found: parity.ParityTable, baseline: Column) -> str:
    """Layouts that are equal in every bit share a row."""
    quantities = [quantity for quantity in Quantity if any(quantity in column.figures for column in found.columns)]
    rows = []
    for row in [[found.reference], *found.rows] if found.share_gradients else found.rows:
        shown = baseline if baseline in row else row[0]
        pairs = [(shown.figures.get(quantity), baseline.figures.get(quantity)) for quantity in quantities]
        rows.append([_names(row, MOST_COLUMNS), *(_cell(*pair, words.cell(*pair)) for pair in pairs)])
    return table([f"against {text(baseline.label)}", *quantities], rows)


def _by_parameter(found: parity.ParityTable, baseline: Column, quantity: Quantity) -> Iterator[str]:
    """Yield the parameters and layouts that differ. Those of a layer that differ alike share a row."""
    theirs, names = baseline.params.get(quantity, {}), found.names(quantity)

    def pair(row: Sequence[Column], name: str) -> tuple[Figure | None, Figure | None]:
        return row[0].params.get(quantity, {}).get(name), theirs.get(name)

    def differs(row: Sequence[Column], name: str) -> bool:
        return agreement(*pair(row, name)) == Agreement.DIFFERENT

    layouts = [row for row in found.rows if any(differs(row, name) for name in names)]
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
    agreeing = len(names) - sum(len(own) for layers in alike.values() for own in layers.values())
    remarks = [f"The other {plural(agreeing, 'parameter')} do not differ there."] if agreeing > 1 else []
    if rows[MOST_ROWS:] or more_layouts:
        remarks.append("More differ, and report.html shows them all.")
    if remarks:
        yield " ".join(remarks)


def _row(layers: dict[str, list[str]], cells: Sequence[str], total: int) -> list[str]:
    if sum(map(len, layers.values())) == total > 1:
        return ["all", f"all {total:,}", *cells]
    own = dict.fromkeys(name.removeprefix(f"{layer}.") for layer, names in layers.items() for name in names)
    is_product = all(len(names) == len(own) for names in layers.values())
    names = list(own) if is_product else [name for names in layers.values() for name in names]
    return [text(listed(list(layers), 3)), text(listed(names, 3)), *cells]
