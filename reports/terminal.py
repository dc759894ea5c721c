"""The terminal view: a header, and an ending with the verdict, the findings and what was not judged.

The ending has a fixed number of rows. Each part can show more or fewer of its items, and says how many it leaves to the
report. The parts grow in the order of `_GROWTH` for as long as the whole fits.
"""

import functools
import math
import os
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from clipcheck.core.results import Run
from clipcheck.reports import recorded, tally
from clipcheck.reports.advice import advice_of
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

MOST_ROWS = 36
"""Of 40, this leaves two for the report's path, and two for the lines that pytest puts around the ending."""
_NARROWEST, _WIDTH_OF_A_LOG = 80, 120
_LONGEST_SENTENCE, _LONGEST_COMMAND = 400, 600
_ANSI = {"bold": 1, "red": 31, "green": 32, "yellow": 33}
_ALL = MOST_ROWS
_GROWTH = (
    *(("not judged", 3), ("notices", 3), ("implementations", 4), ("named", 4), ("in full", 3), ("caveats", _ALL)),
    *(("table", 1), ("checked", _ALL), ("named", 8), ("advice", 2), ("in full", _ALL), ("table", 10)),
    *(("not judged", 6), ("notices", _ALL), ("named", _ALL), ("implementations", _ALL), ("advice", _ALL)),
    ("advice in full", _ALL),
)


def header(run: Run) -> list[str]:
    """Return the lines that open a run."""
    return [
        f"clipcheck {run.versions['clipcheck']}: {environment(run)}, profile {run.profile}, seed {run.seed}",
        f"implementations: {', '.join(run.impls)}",
        *(f"  {name} is loaded from {declared.file}" for name, declared in run.impls.items() if declared.file),
        *untried_torch(run),
    ]


def summary(results: Results) -> list[Line]:
    """Return the lines that close a run, each with its style. Any entries to paste into a file come before them."""
    ending = _Ending(results)
    width = max(shutil.get_terminal_size((_WIDTH_OF_A_LOG, 0)).columns, _NARROWEST)
    shown = Counter({"named": 1, "in full": 1})
    for part, most in _GROWTH:
        while shown[part] < min(most, ending.items[part]):
            more = shown + Counter([part])
            if sum(math.ceil(len(text) / width) or 1 for text, _ in ending.lines(more)) > MOST_ROWS:
                break
            shown = more
    entries: list[Line] = [(line, "") for line in tight_entries(results).splitlines()]
    return _paragraphs([entries, ending.lines(shown)])


def show(lines: Iterable[Line]) -> None:
    """Print lines, in colour on a terminal."""
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for text, style in lines:
        print(f"\x1b[{_ANSI[style]}m{text}\x1b[0m" if style and has_colour else text)


def _paragraphs(parts: Iterable[Sequence[Line]]) -> list[Line]:
    lines: list[Line] = []
    for part in filter(None, parts):
        lines += [("", ""), *part] if lines else part
    return lines


def _short(text: str, indent: int = 0, most: int = _LONGEST_SENTENCE) -> str:
    return " " * indent + textwrap.shorten(text, most, placeholder=" ...")


def _first(lines: Sequence[Line], count: int, noun: str, indent: int = 0) -> list[Line]:
    """Return so many lines, and one for the rest."""
    if len(lines) <= count:
        return list(lines)
    rest = plural(len(lines) - count, f"more {noun}" if count else noun)
    return [*lines[:count], (f"{' ' * indent}The report has {rest}.", "")]


def _command(command: str) -> list[Line]:
    """A command that was cut would not run, so a very long one is left to the report."""
    return [(f"     {command}", "")] if len(command) <= _LONGEST_COMMAND else []


class _Ending:
    """All that could be shown."""

    def __init__(self, results: Results) -> None:
        groups, repeats = tally.groups_of(results)
        counts = tally.count(result for group in groups for result in group.results)
        style: Style = "red" if tally.is_red(counts) else "yellow" if is_partial(results, groups) else "green"
        self._verdict: Line = (_short(verdict(results, groups)), style)
        self._findings, self._advice = ranked_findings(groups), advice_of(groups)
        self._notices: list[Line] = [(_short(notice), "yellow") for notice in notices(results, groups, repeats)]
        suites = [group for group in groups if not group.has_jobs]
        self._implementations = [_implementation(group) for group in suites]
        self._not_judged = list(_withheld(suites))
        self._tables = [recorded.table_of(group) for group in groups if group.has_jobs]
        self._checked: list[Line] = []
        self._caveats: list[Line] = []
        for table in self._tables:
            self._not_judged += [(_short(gap, 2, _LONGEST_COMMAND), "yellow") for gap in table.gaps]
            self._checked += [(_short(note), "") for note in table.checked]
            self._caveats += [(_short(note, 0, _LONGEST_COMMAND), "") for note in table.caveats]
        self._table_lines = functools.cache(self._lines_of_tables)
        self.items = {
            **dict.fromkeys(("named", "in full"), len(self._findings)),
            **dict.fromkeys(("advice", "advice in full"), len(self._advice)),
            "not judged": len(self._not_judged),
            "notices": len(self._notices),
            "implementations": len(self._implementations),
            "caveats": len(self._caveats),
            "checked": len(self._checked),
            "table": _ALL if self._tables else 0,
        }
        """How many items each part has."""

    def _lines_of_tables(self, most_params: int) -> list[Line]:
        return [line for table in self._tables for line in _table(table, most_params)]

    def lines(self, shown: Counter[str]) -> list[Line]:
        """Return the ending with so many items of each part."""
        not_judged = _first(self._not_judged, shown["not judged"], "reason", indent=2)
        notes = [*self._caveats[: shown["caveats"]], *self._notices[: shown["notices"]]]
        all_notes = len(self._checked) + len(self._caveats) + len(self._notices)
        notes = [*self._checked[: shown["checked"]], *notes]
        if left := all_notes - len(notes):
            notes.append((f"The report has {plural(left, 'more note' if notes else 'note')}.", ""))
        parts: list[list[Line]] = [
            [self._verdict, *_first(self._implementations, shown["implementations"], "implementation", indent=2)],
            list(_findings(self._findings, max(shown["named"], shown["in full"]), shown["in full"])),
            self._table_lines(shown["table"]),
            [("Not judged", "bold"), *not_judged] if not_judged else [],
            list(self._advice_lines(shown["advice"], shown["advice in full"])),
            notes,
        ]
        return _paragraphs(parts)

    def _advice_lines(self, named: int, in_full: int) -> Iterator[Line]:
        if self._advice:
            yield "Advice, which fails nothing", "bold"
        for number, item in enumerate(self._advice[:named], 1):
            yield _short(f"- {item.heading} [{plural(item.cases, 'case')}]", 3), ""
            if number <= in_full:
                yield _short(item.record.sentence, 5), ""
                yield from _command(item.rerun)
        if rest := self._advice[named:]:
            yield f"   The report has {len(rest):,}{' more' if named else ''}.", ""


def _implementation(group: tally.ImplResults) -> Line:
    counts = tally.count(group.results)
    if not group.is_judged:
        return _short(f"{group.label}: {nothing_judged(group)}", 2), "red"
    style: Style = "red" if tally.is_red(counts) else "yellow" if counts["known"] else ""
    return _short(f"{group.label}: {tally.in_words(counts)}", 2), style


def _withheld(groups: Sequence[tally.ImplResults]) -> Iterator[Line]:
    """Cases that were skipped come first, since they keep a run from passing."""
    reasons = [(group, withheld) for group in groups for withheld in withheld_from(group)]
    for group, withheld in sorted(reasons, key=lambda pair: (not pair[1].example.is_missed, -pair[1].cases)):
        owner = f" for {group.label}" if len(groups) > 1 else ""
        yield _short(f"{withheld.counted}{owner}: {withheld.reason} {withheld.example.unlock}", 2), ""


def _table(table: recorded.JobsTable, most_params: int) -> Iterator[Line]:
    """One job that passes has nothing to set side by side."""
    if not most_params or not table.is_telling:
        return
    rows = [["", *(result.layout for result in table.results)]]
    styles: list[Style] = ["bold"]
    for row in table.rows(most_params):
        rows.append([row.label, *(cell.text for cell in row.cells)])
        styles.append("red" if row.is_wrong else "")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for cells, style in zip(rows, styles, strict=True):
        yield "   ".join(map(str.ljust, cells, widths)).rstrip(), style


def _in_full(finding: Finding) -> Iterator[Line]:
    sentences = [
        sentence_of(finding.example),
        finding.remark,
        finding.unlike_known,
        finding.consequences,
        finding.where,
    ]
    for sentence in filter(None, sentences):
        yield _short(sentence, 5), ""
    if not finding.group.has_jobs:  # their command is the one that has just been typed
        yield from _command(finding.rerun)
    if finding.fix:
        yield _short(f"Fix: {finding.fix}", 5), "bold"


def _findings(findings: Sequence[Finding], named: int, in_full: int) -> Iterator[Line]:
    rank = ""
    for number, finding in enumerate(findings[:named], 1):
        if finding.rank != rank:
            rank = finding.rank
            yield rank, "bold"
        count = "" if finding.group.has_jobs else f" [{finding.count}]"
        yield f"{number:3}. {_short(finding.heading)}{count}", "yellow" if finding.example.known else "red"
        if number <= in_full:
            yield from _in_full(finding)
    if rest := findings[named:]:
        new = sum(not finding.example.known for finding in rest)
        kinds = "" if new == len(rest) else f", {new:,} of them new" if new else ", all known"
        worst = _short(rest[0].heading, most=_NARROWEST)
        yield (
            f"The report has {plural(len(rest), 'more finding')}{kinds}. The worst: {worst}",
            "red" if new else "yellow",
        )
    elif in_full < len(findings):
        yield "The report has the cause and the fix of each.", ""
