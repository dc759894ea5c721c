"""The terminal view: a header, and a matrix of layout by norm for each implementation."""

from collections import Counter
from collections.abc import Iterator

from clipcheck.core.results import Run
from clipcheck.reports import tally
from clipcheck.reports.failures import check_lines
from clipcheck.reports.findings import findings_of
from clipcheck.reports.reading import Results
from clipcheck.reports.summary_text import environment, notices, untried_torch, verdict, want_of_gpus


def header(run: Run) -> list[str]:
    return [
        f"clipcheck {run.versions['clipcheck']}: {environment(run)}, profile {run.profile}, seed {run.seed}",
        f"implementations: {', '.join(run.impls)}",
        *untried_torch(run),
    ]


def _colour(counts: Counter[str]) -> str:
    return "red" if tally.is_red(counts) else "yellow" if counts["known"] else "green" if counts["pass"] else ""


def summary(results: Results) -> Iterator[tuple[str, str]]:
    """Lines, each with a colour or none."""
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
    yield verdict(results, groups), "red" if tally.is_red(counts) else "yellow" if want_of_gpus(groups) else "bold"
