"""The time, memory and page size of `clipcheck report` for a run's results, and for ten times as many.

python -m benchmarks.report RESULTS_FOLDER [--against COMMIT]

The copies differ in the implementation's name and in every measured number, so that they do not compress away.
"""

import argparse
import json
import random
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

from benchmarks import launching


def varied(line: str, copy: int) -> str:
    """Return a line of a results file as it stands in the numbered copy."""
    scale = 1 + random.Random(copy).random()
    record: Any = json.loads(line, parse_float=lambda text: float(text) * scale)
    if record["kind"] == "run":
        record["impls"] = {f"{name}-{copy}": declared for name, declared in record["impls"].items()}
    elif record["kind"] == "result":
        record["impl"] += f"-{copy}"
    return json.dumps(record) + "\n"


def in_browser(report: Path) -> list[float]:
    """Return the seconds that it takes to open the page, to filter it, and to open a cell."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()

        def open_a_cell() -> None:
            if not page.locator(".matrix a").count():  # with many implementations, the matrices start closed
                page.locator("#matrices summary").first.click()
            page.locator(".matrix a").first.click()

        steps: list[Callable[[], Any]] = [
            lambda: page.goto(report.as_uri()),
            lambda: page.get_by_label("Norm", exact=True).select_option("2"),
            open_a_cell,
        ]
        seconds = []
        for step in steps:
            start = time.perf_counter()
            step()
            page.wait_for_selector("body[aria-busy=false]")
            page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
            seconds.append(time.perf_counter() - start)
        return seconds


def write_copies(source: Path, copies: int, path: Path) -> None:
    """Write so many copies of a results file into one."""
    with path.open("w") as out:
        for copy in range(copies):
            with source.open() as lines:
                out.writelines(varied(line, copy) for line in lines)


def main() -> None:
    """Print a row of measurements for each size."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, metavar="RESULTS_FOLDER")
    launching.add_against(parser)
    options = parser.parse_args()
    source = options.results / "results.jsonl"
    print("| code | cases | time | peak memory | page | opens in | filters in | a cell opens in |")
    with tempfile.TemporaryDirectory() as name, launching.trees(options.against) as trees:
        path, page = Path(name, "copies.jsonl"), Path(name, "report.html")
        for copies in (1, 10):
            write_copies(source, copies, path)
            cases = copies * source.read_text().count('"kind":"result"')
            for label, tree in trees.items():
                used = launching.measured(tree, "-m", "clipcheck", "report", path, "--out", name)
                if used.code:
                    raise SystemExit("clipcheck report failed")
                cells = [label, f"{cases:,}", f"{used.seconds:.1f} s", f"{used.mebibytes:.0f} MiB"]
                cells += [f"{page.stat().st_size / 1e6:.1f} MB", *(f"{each:.2f} s" for each in in_browser(page))]
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
