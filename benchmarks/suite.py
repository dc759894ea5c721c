"""Times `pytest suites/ -n auto`: against a commit, on simulated GPUs, and on fewer cores. Linux only.

python -m benchmarks.suite [--against COMMIT] [--keep FOLDER] [cpu] [sim] [scaling]

With a commit, `clipcheck diff` also says whether any verdict has changed since.
"""

import argparse
import collections
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks import launching
from clipcheck.adapters import rank_owner
from clipcheck.reports import reading, tally
from clipcheck.reports.summary_text import plural

PARTS = ("cpu", "sim", "scaling")


def run_suite(tree: Path, report: Path, *options: str) -> float:
    """Return the seconds that a green run takes."""
    words = ["-m", "pytest", "suites/", "-q", "-p", "no:cacheprovider", "-n", "auto", f"--report-dir={report}"]
    used = launching.measured(tree, *words, *options)
    if used.code:
        raise SystemExit(f"The run is not green:\n{used.output[-3000:]}")
    return used.seconds


def share_of_longest_group(report: Path) -> float:
    """Return the largest share of the cases' time that one set of ranks takes. No number of workers divides that."""
    seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
    for group in tally.groups_of(reading.read([report]))[0]:
        for result in group.results:
            seconds[rank_owner(group.impl), result.layout] += result.seconds
    return max(seconds.values()) / sum(seconds.values())


def scaling(folder: Path) -> None:
    """Print the time of the quick profile on one core, and on each double of that."""
    cores = sorted(os.sched_getaffinity(0))
    seconds = {}
    for power in range(len(cores).bit_length()):
        count = 2**power
        os.sched_setaffinity(0, cores[:count])
        seconds[count] = run_suite(launching.ROOT, folder / "scaling", "--profile=quick")
        speedup = seconds[1] / seconds[count]
        print(f"The quick profile on {plural(count, 'core')}: {seconds[count]:.0f} s, a speed-up of {speedup:.2f}.")
    os.sched_setaffinity(0, cores)


def main() -> None:
    """Print each part's times and ratios."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"some of {', '.join(PARTS)}")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="copy the reports there")
    launching.add_against(parser)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}. Choose from {', '.join(PARTS)}.")
    with tempfile.TemporaryDirectory() as name, launching.trees(options.against) as trees:
        folder = Path(name)
        if "cpu" in options.parts or "sim" in options.parts:
            now = run_suite(trees["now"], folder / "now")
            share = share_of_longest_group(folder / "now")
            print(f"The default run: {now:.0f} s. Its longest group of cases takes {share:.0%} of all.", flush=True)
            if options.against:
                before = run_suite(trees[options.against], folder / "before")
                print(f"At {options.against}: {before:.0f} s. Now it takes {now / before:.2f} of that.")
                diff = launching.measured(trees["now"], "-m", "clipcheck", "diff", folder / "before", folder / "now")
                print(diff.output, flush=True)
            if "sim" in options.parts:
                simulated = run_suite(trees["now"], folder / "sim", "--device=sim")
                print(f"On simulated GPUs: {simulated:.0f} s, {simulated / now:.2f} times the CPU's.", flush=True)
        if "scaling" in options.parts:
            scaling(folder)
        if options.keep:
            shutil.copytree(folder, options.keep, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
