"""The terminal view: a header, and a matrix of layout by norm for each implementation."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from clipcheck.core.results import Run
from clipcheck.reports import tally
from clipcheck.reports.failures import check_lines
from clipcheck.reports.findings import findings_of
from clipcheck.reports.reading import Results
from clipcheck.reports.summary_text import environment, notices, untried_torch, verdict, want_of_gpus

Style = Literal["", "bold", "green", "yellow", "red"]
"""How a line is shown, by the names that pytest's terminal uses."""


def header(run: Run) -> list[str]:
    """Return the lines that open a run."""
    return [
        f"clipcheck {run.versions['clipcheck']}: {environment(run)}, profile {run.profile}, seed {run.seed}",
        f"implementations: {', '.join(run.impls)}",
        *untried_torch(run),
    ]


def _colour(counts: Counter[str]) -> Style:
    if tally.is_red(counts):
        return "red"
    if counts["known"]:
        return "yellow"
    return "green" if counts["pass"] else ""


def summary(results: Results) -> Iterator[tuple[str, Style]]:
    """Yield the lines that close a run, each with its style."""
    groups, repeats = tally.groups_of(results)
    for group in groups:
        layouts, norms, cells = group.matrix()
        rows = [["layout", *map(tally.norm_title, norms)]]
        rows += [
            [layout, *(tally.in_words(cells.get((layout, n), Counter())) or "-" for n in norms)] for layout in layouts
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield f"{group.label}: {tally.in_words(tally.count(group.results))}", "bold"
        for row in rows:
            counts = sum((cells.get((row[0], norm), Counter()) for norm in norms), Counter[str]())
            yield "  " + "   ".join(map(str.ljust, row, widths)).rstrip(), _colour(counts)
        yield "", ""
    for finding in (finding for group in groups for finding in findings_of(group)):
        result = finding.smallest
        yield finding.heading, "yellow" if result.known else "red"
        for line in (result.diagnosis or check_lines(result)[0], finding.extent, finding.rerun):
            yield f"  {line}", ""
    for notice in notices(results, groups, repeats):
        yield notice, "yellow"
    counts = tally.count(result for group in groups for result in group.results)
    if tally.is_red(counts):
        style: Style = "red"
    elif want_of_gpus(groups):
        style = "yellow"
    else:
        style = "bold"
    yield verdict(results, groups), style
