"""The terminal view: a header, each implementation's results, and a last screen with the findings and the verdict."""

import math
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from clipcheck.core.results import BAD, JUDGED, Result, Run
from clipcheck.reports import recorded, tally
from clipcheck.reports.advice import GroupedAdvice, advice_of
from clipcheck.reports.failures import sentence_of
from clipcheck.reports.findings import Finding, ranked_findings
from clipcheck.reports.not_judged import nothing_judged, withheld_from
from clipcheck.reports.reading import Results
from clipcheck.reports.summary_text import (
    environment,
    is_partial,
    notices,
    plural,
    tight_entries,
    untried_torch,
    verdict,
)

Style = Literal["", "bold", "green", "yellow", "red"]
"""How a line is shown, by the names that pytest's terminal uses."""
Line = tuple[str, Style]

SCREEN_ROWS = 20
"""Of 24 rows, this leaves two for the files that were written, one for pytest's last line and one for the prompt."""
_NARROWEST = 80
_MOST_REASONS = 5
_MOST_PARAMS = 10
_LONGEST_SENTENCE = 320


def header(run: Run) -> list[str]:
    """Return the lines that open a run."""
    return [
        f"clipcheck {run.versions['clipcheck']}: {environment(run)}, profile {run.profile}, seed {run.seed}",
        f"implementations: {', '.join(run.impls)}",
        *(f"  {name} is loaded from {declared.file}" for name, declared in run.impls.items() if declared.file),
        *untried_torch(run),
    ]


def summary(results: Results) -> Iterator[Line]:
    """Yield the lines that close a run, each with its style."""
    groups, repeats = tally.groups_of(results)
    for group in groups:
        yield from _jobs(group) if group.has_jobs else _implementation(group)
    notes = notices(results, groups, repeats)
    yield from ((note, "yellow") for note in notes)
    yield from ((line, "") for line in tight_entries(results).splitlines())
    yield "", ""
    style: Style = "yellow" if is_partial(results, groups) else "bold"
    if tally.is_red(tally.count(result for group in groups for result in group.results)):
        style = "red"
    yield from _last_screen(ranked_findings(groups), advice_of(groups), len(notes), (verdict(results, groups), style))


def _colour(counts: Counter[str]) -> Style:
    if tally.is_red(counts):
        return "red"
    if counts["known"]:
        return "yellow"
    return "green" if counts["pass"] else ""


def _implementation(group: tally.ImplResults) -> Iterator[Line]:
    counts = tally.count(group.results)
    if group.is_judged:
        yield f"{group.label}: {tally.in_words(counts)}", _colour(counts)
    else:
        yield f"{group.label}: {nothing_judged(group)}", "red"
    if group.has_failures and not group.is_generated:
        yield from _matrix(group)
    reasons = withheld_from(group)
    for withheld in reasons[:_MOST_REASONS]:
        yield f"  {withheld.counted}: {withheld.reason} {withheld.example.unlock}".rstrip(), ""
    if rest := reasons[_MOST_REASONS:]:
        cases = plural(sum(withheld.cases for withheld in rest), "more case")
        yield f"  {cases} not judged, for {plural(len(rest), 'other reason')}. The report has them.", ""


def _jobs(group: tally.ImplResults) -> Iterator[Line]:
    table = recorded.table_of(group)
    rows = [["", *(result.layout for result in table.results)]]
    styles: list[Style] = ["bold"]
    for row in table.rows(_MOST_PARAMS):
        rows.append([row.label, *(cell.text for cell in row.cells)])
        styles.append("red" if row.is_wrong else "")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for cells, style in zip(rows, styles, strict=True):
        yield "   ".join(map(str.ljust, cells, widths)).rstrip(), style
    yield "", ""
    yield from ((note, "") for note in table.notes)
    yield from ((gap, "yellow") for gap in table.gaps)


def _matrix(group: tally.ImplResults) -> Iterator[Line]:
    def cell(results: Iterable[Result]) -> str:
        failed = [result.status in BAD for result in results if result.status in JUDGED]
        return f"{sum(failed)}/{len(failed)}" if failed else "-"

    layouts, norms, _ = group.matrix()
    rows = [["failed/judged", *map(tally.norm_title, norms), "known", "not judged"]]
    styles: list[Style] = [""]
    for layout in layouts:
        results = [result for result in group.results if result.layout == layout]
        counts = tally.count(results)
        cells = [cell(result for result in results if tally.norm_column(result) == norm) for norm in norms]
        rows.append([layout, *cells, str(counts["known"]), str(counts["unsupported"] + counts["skip"])])
        styles.append(_colour(counts))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for (first, *cells), style in zip(rows, styles, strict=True):
        yield "  " + "   ".join([first.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]), style


def _last_screen(findings: Sequence[Finding], advice: Sequence[GroupedAdvice], notes: int, ending: Line) -> list[Line]:
    """Show the worst finding in full, then name as many others as fit, then give as many as fit in full."""
    width = max(shutil.get_terminal_size().columns, _NARROWEST)

    def screen(named: int, in_full: int) -> list[Line]:
        lines = [*_findings(findings, named, in_full), *_advice(advice, named - len(findings), in_full - len(findings))]
        pointers = []
        if in_full < len(findings) + len(advice):
            pointers.append("report.html and report.md have each in full.")
        if notes and lines:
            pointers.append(f"See also {plural(notes, 'note')} above.")
        if pointers:
            lines.append((" ".join(pointers), ""))
        return [*lines, ending]

    def fits(lines: Iterable[Line]) -> bool:
        return sum(math.ceil(len(text) / width) for text, _ in lines) <= SCREEN_ROWS

    most = min(len(findings) + len(advice), SCREEN_ROWS)
    named = next((count for count in range(most, 1, -1) if fits(screen(count, 1))), 1)
    in_full = next((count for count in range(named, 1, -1) if fits(screen(named, count))), 1)
    return screen(named, in_full)


def _sentence(text: str) -> Line:
    return f"     {textwrap.shorten(text, _LONGEST_SENTENCE, placeholder=' ...')}", ""


def _findings(findings: Sequence[Finding], named: int, in_full: int) -> Iterator[Line]:
    rank = ""
    for number, finding in enumerate(findings[:named], 1):
        result = finding.example
        if finding.rank != rank:
            rank = finding.rank
            yield rank, "bold"
        yield f"{number:3}. {finding.heading} [{finding.count}]", "yellow" if result.known else "red"
        if number <= in_full:
            yield _sentence(sentence_of(result))
            if finding.remark:
                yield _sentence(finding.remark)
            if finding.unlike_known:
                yield _sentence(finding.unlike_known)
            if not finding.group.has_jobs:  # their command is the one that has just been typed
                yield f"     {finding.rerun}", ""
    if rest := findings[named:]:
        new = Counter(finding.harm.words for finding in rest if not finding.example.known)
        parts = [f"{harm} ({count})" for harm, count in new.items()]
        if known := len(rest) - new.total():
            parts.append(f"known ({known})")
        yield f"{plural(len(rest), 'more finding')}: {', '.join(parts)}.", "red" if new else "yellow"


def _advice(advice: Sequence[GroupedAdvice], named: int, in_full: int) -> Iterator[Line]:
    """If there is no room to name each, one line has their titles."""
    lead = "Advice, which fails nothing"
    if not advice:
        return
    if named < len(advice):
        titles = "; ".join(dict.fromkeys(item.title for item in advice))
        yield textwrap.shorten(f"{lead}: {titles}.", 2 * _NARROWEST, placeholder=" ..."), ""
        return
    yield lead, "bold"
    for number, item in enumerate(advice, 1):
        yield f"   - {item.heading} [{plural(item.cases, 'case')}]", ""
        if number <= in_full:
            yield _sentence(item.record.sentence)
            yield f"     {item.rerun}", ""
