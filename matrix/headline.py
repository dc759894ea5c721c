"""Rewrites the conformance table in docs/frameworks.md and the README's screenshot, from the results of `make matrix`.

python -m matrix.headline [FOLDER]
"""

import re
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

from clipcheck.core.results import BAD
from clipcheck.reports import reading, tally
from clipcheck.reports.findings import findings_of
from matrix.run import ROOT

_TABLE = re.compile(r"(?s)(?<=<!-- conformance -->\n).*(?=<!-- /conformance -->)")


def table(folder: Path) -> str:
    """Return the conformance table for the results in the folder, in Markdown."""
    rows = ["| implementation | pass | fail | unsupported | causes |", "| --- | ---: | ---: | ---: | --- |"]
    for group in sorted(tally.groups_of(reading.read([folder]))[0], key=lambda group: group.impl):
        statuses = [result.status for result in group.results]
        counts = statuses.count("pass"), sum(status in BAD for status in statuses), statuses.count("unsupported")
        causes = ", ".join(sorted({finding.example.cause for finding in findings_of(group)}))
        rows.append(f"| {group.label} | {' | '.join(f'{count:,}' for count in counts)} | {causes} |")
    return "\n".join(rows) + "\n"


def photograph(report: Path, picture: Path) -> None:
    """Save a screenshot of the top of a report."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 760})
        page.goto(f"{report.resolve().as_uri()}#impl=torchtitan 0.3.0")
        page.wait_for_selector("body[aria-busy=false]")
        with_local_paths = page.locator("summary", has_text=re.compile(r"\d+ implementation")).first
        with_local_paths.evaluate("summary => summary.parentElement.open = false")
        page.screenshot(path=picture)


def main() -> None:
    """Rewrite the table and the screenshot."""
    folder = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "clipcheck-report/matrix"
    page = ROOT / "docs/frameworks.md"
    page.write_text(_TABLE.sub(lambda _: table(folder), page.read_text()))
    photograph(folder / "report.html", ROOT / "docs/report.png")


if __name__ == "__main__":
    main()
