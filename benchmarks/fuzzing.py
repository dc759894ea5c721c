"""Measures `clipcheck fuzz`: which faults it finds, how far it shrinks them, and how fast it runs.

python -m benchmarks.fuzzing faults [--seed N] [--seconds S] [NAME ...]
python -m benchmarks.fuzzing speed [--impl X]

A NAME is a fault of the catalogue, or anything that --impl takes. By default it is every clip-level fault. Each search
stops at its first failure, and its time includes the shrinking.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from clipcheck import subjects
from clipcheck.core.results import JUDGED, Result, Run
from clipcheck.faults import catalogue
from clipcheck.fixtures.case_runner import CaseRunner, load_implementation, start_launcher
from clipcheck.fixtures.generated import ids
from clipcheck.fixtures.generated.drawing import drawn_apart
from clipcheck.fixtures.generated.space import parameters_of
from clipcheck.fixtures.searching.search import Search
from clipcheck.fixtures.selection import Selection
from clipcheck.known import Matcher
from clipcheck.reports import reading
from clipcheck.runners.devices import choose_target
from clipcheck.runners.launcher import Launcher

SMALL_RANKS, SMALL_PARAMETERS = 4, 3


def first_failure(root: Launcher, name: str, seed: int, seconds: float) -> tuple[Result | None, float]:
    """Return the first shrunk failure of one implementation, and how long it took."""
    fault = catalogue().get(name)
    target = choose_target(fault.device if fault else "cpu", None, gpus=8)
    impl = load_implementation(root, subjects.resolve([f"fault:{name}" if fault else name])[0], target)
    found: list[Result] = []
    start = time.monotonic()
    with (
        contextlib.closing(CaseRunner(target, seed, 60, bitwise=False)) as runner,
        drawn_apart(Selection(), seed, root.folder) as cases,
    ):
        search = Search(runner, impl, Selection(), Matcher([], Run()), found.append, start + seconds)
        while not found and time.monotonic() - start < seconds:
            search.take(next(cases))
    Launcher(impl.loaded_at).end()
    return next(iter(found), None), time.monotonic() - start


def faults(names: list[str], seed: int, seconds: float) -> None:
    """Print a line for each implementation, and the totals."""
    names = names or [name for name, fault in catalogue().items() if not fault.shown_by.startswith("trained/")]
    times, small, named = [], 0, 0
    with contextlib.closing(start_launcher()) as root:
        for name in names:
            result, took = first_failure(root, name, seed, seconds)
            if result is None:
                print(f"{name}: NOT FOUND in {took:.0f} s", flush=True)
                continue
            case, expected = ids.read(result.id), catalogue()[name].cause if name in catalogue() else result.cause
            times.append(took)
            small += case.layout.ranks <= SMALL_RANKS and parameters_of(case) <= SMALL_PARAMETERS
            named += result.cause == expected
            cause = result.cause if result.cause == expected else f"{result.cause}, NOT {expected}"
            print(f"{name}: {took:.1f} s, {result.id}\n    [{cause}] {result.diagnosis}", flush=True)
    print(
        f"{len(times)} of {len(names)} found within {seconds:g} s, in a median of {statistics.median(times):.1f} s and "
        f"at most {max(times):.1f} s. {small} shrank to at most {SMALL_RANKS} ranks and {SMALL_PARAMETERS} parameters, "
        f"and {named} were given the catalogue's cause."
    )


def judged_in_a_second(*words: str) -> float:
    """Run a command of clipcheck's, and return its judged cases over all the time that it took."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.monotonic()
        subprocess.run([sys.executable, "-m", "clipcheck", *words, f"--report-dir={folder}"], stdout=subprocess.DEVNULL)
        took = time.monotonic() - start
        judged = sum(result.status in JUDGED for _, result in reading.read([Path(folder)]))
    print(f"clipcheck {' '.join(words)}: {judged:,} judged cases in {took:.0f} s, {judged / took:.1f} a second")
    return judged / took


def speed(impl: str) -> None:
    """Set the search against the fixed suite's planted cases, which are its fastest."""
    fixed = judged_in_a_second("run", f"--impl={impl}", "-n", "auto", "--case=planted/*", "--tb=no")
    generated = judged_in_a_second("fuzz", f"--impl={impl}", "--seconds=60")
    print(f"fuzz judges {generated / fixed:.2f} times as many cases in a second")


def main() -> None:
    """Run the chosen measurement."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("faults", "speed"))
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=60.0)
    parser.add_argument("--impl", default="control")
    options = parser.parse_intermixed_args()
    if options.what == "faults":
        faults(options.names, options.seed, options.seconds)
    else:
        speed(options.impl)


if __name__ == "__main__":
    main()
