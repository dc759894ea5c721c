"""Writes the report files beside a results file."""

from pathlib import Path

from clipcheck.reports import markdown
from clipcheck.reports.reading import Results


def write_views(results: Results, folder: Path) -> list[Path]:
    written = []
    for name, render in (("report.md", markdown.render),):
        written.append(folder / name)
        written[-1].write_text(render(results), encoding="utf-8", errors="replace")
    return written
