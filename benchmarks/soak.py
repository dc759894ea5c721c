"""Measures the memory and open files of every process, over ten times as many cases as a default run has.

python -m benchmarks.soak [--times 10]

One set of ranks lives throughout. Beside it, an implementation that raises has its ranks replaced again and again.
"""

import argparse
import itertools

import psutil

from clipcheck import subjects
from clipcheck.core.layouts import parse_layout
from clipcheck.fixtures import registry
from clipcheck.fixtures.case_runner import CaseRunner, load_implementation, start_launcher
from clipcheck.fixtures.running import run_case
from clipcheck.fixtures.selection import Selection
from clipcheck.runners.devices import Target


def usage() -> str:
    """Return the table's cells for the processes, memory and open files of this process and its descendants."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    living = [process for process in family if process.status() != psutil.STATUS_ZOMBIE]
    memory = sum(process.memory_full_info().pss for process in living)
    return f"{len(family)} | {memory / 2**20:.0f} MiB | {sum(process.num_fds() for process in living)}"


def main() -> None:
    """Print one row of the table after each default run's worth of cases."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--times", type=int, default=10)
    options = parser.parse_args()
    target, root = Target("cpu", "gloo"), start_launcher()
    default_run = len(subjects.resolve([])) * sum(1 for _ in registry.all_cases(Selection()))
    control, raising = (
        load_implementation(root, each, target) for each in subjects.resolve(["control", "fault:empty-shard-raises"])
    )
    lasting, replaced = (CaseRunner(target, 0, timeout=600, bitwise=False) for _ in range(2))
    cases = list(registry.all_cases(Selection(layouts=(parse_layout("fsdp2"),), patterns=("planted/*",))))
    raises = next(case for case in cases if run_case(replaced, raising, case).status == "error")
    endless = enumerate(itertools.cycle(cases))
    print("| cases | processes | memory | open files |")
    for done in range(1, options.times + 1):
        for number, case in itertools.islice(endless, default_run):
            lasting.seed = number // len(cases)
            if (result := run_case(lasting, control, case)).status != "pass":
                raise SystemExit(f"false alarm: {case.id} --seed {lasting.seed}: {result.diagnosis}")
            if number % 500 == 0 and run_case(replaced, raising, raises).status != "error":
                raise SystemExit(f"{raises.id} no longer raises")
        print(f"| {done * default_run:,} | {usage()} |", flush=True)
    lasting.close()
    replaced.close()
    root.close()


if __name__ == "__main__":
    main()
