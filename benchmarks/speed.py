"""Times a planted case in clipcheck, in a bare loop, in MultiProcContinuousTest and with a fresh torchrun.

python -m benchmarks.speed [--impl X] [--repeats N] [LAYOUT ...]
"""

import argparse
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import launching
from clipcheck import subjects
from clipcheck.core.layouts import parse_layout
from clipcheck.fixtures import registry
from clipcheck.fixtures.case_runner import CaseRunner, LoadedImplementation, load_implementation, start_launcher
from clipcheck.fixtures.running import run_case
from clipcheck.fixtures.selection import Selection
from clipcheck.runners.devices import Target

CPU = Target("cpu", "gloo")


def timed(function: Callable[..., Any], *arguments: Any) -> float:
    """Return how many seconds the call takes."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def on_new_ranks(subject: LoadedImplementation, cases: list[registry.AnyCase]) -> list[registry.AnyCase]:
    """Run the cases on ranks that are started for them, and return those that pass."""
    runner = CaseRunner(CPU, seed=0, timeout=600, bitwise=False)
    passing = [case for case in cases if run_case(runner, subject, case).status == "pass"]
    runner.close()
    return passing


def measure(subject: LoadedImplementation, layout: str, repeats: int, folder: Path) -> None:
    """Time one layout's cases in each way, and print the ratios."""
    selection = Selection(layouts=(parse_layout(layout),), patterns=("planted/*",))
    # The bare loop has no way to survive a call that raises, and another order of the ranks would start new ones.
    plain = [case for case in registry.all_cases(selection) if "error-if" not in case.id and not case.arrangement.order]
    cases = on_new_ranks(subject, plain)
    ranks, count, every, one = cases[0].layout.ranks, len(cases), folder / "every", folder / "one"
    every.write_bytes(pickle.dumps((subject.subject, cases * 2)))
    one.write_bytes(pickle.dumps((subject.subject, cases[:1])))
    options = ["--keep-duplicates", *["suites/test_planted.py"] * 2, f"--impl={subject.subject.name}"]
    options += [f"--case={case.id}" for case in cases]
    ways: dict[str, Callable[[], list[float]]] = {
        "clipcheck": lambda: launching.suite(*options, "--profile=default")["cases"],
        "the floor": lambda: launching.torchrun(ranks, "benchmarks.floor", every),
        "MultiProcContinuousTest": lambda: launching.python("-m", "benchmarks.continuous", every),
    }
    runs = [{name: way() for name, way in ways.items()} for _ in range(repeats)]
    assert all(len(seconds) == 2 * count for run in runs for seconds in run.values())
    cold = timed(launching.torchrun, ranks, "benchmarks.floor", one)
    replace = statistics.median(timed(on_new_ranks, subject, cases[:1]) for _ in range(5))

    print(f"{layout}: {ranks} ranks, {count} cases, {subject.subject.name}")
    # The very first case pays for starting the ranks. The second time, DTensor has planned every operation.
    first, second = slice(1, count), slice(count, None)
    averages: list[tuple[str, slice, Callable[[list[float]], float]]] = [
        ("median case", first, statistics.median),
        ("mean case", first, statistics.fmean),
        ("mean case, second time", second, statistics.fmean),
    ]
    for title, part, average in averages:
        cost = {name: statistics.median(average(run[name][part]) for run in runs) for name in ways}
        own = cost.pop("clipcheck")
        ratios = "; ".join(f"{own / other:.2f} times {name}" for name, other in cost.items())
        print(f"  {title}: {own * 1e3:.1f} ms; {ratios}; 1/{cold / own:.0f} of a torchrun")
    print(f"  new ranks and one case: {replace:.2f} s, 1/{cold / replace:.0f} of a torchrun ({cold:.1f} s)", flush=True)


def main() -> None:
    """Measure each layout that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layouts", nargs="*", default=["fsdp4", "fsdp8", "fsdp2-tp2"], metavar="LAYOUT")
    parser.add_argument("--impl", default="torch")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    root = start_launcher()
    subject = load_implementation(root, subjects.resolve([options.impl])[0], CPU)
    with tempfile.TemporaryDirectory() as folder:
        for layout in options.layouts:
            measure(subject, layout, options.repeats, Path(folder))
    root.close()


if __name__ == "__main__":
    main()
