"""Measures how much of each bound right code uses, over many seeds. It exits with 1 on any false alarm.

python -m benchmarks.margins [--seeds 20] [--case PATTERN ...]

`control` gets the cases of a clip function, and the built-in trainer those that only a trainer gets.
"""

import argparse
from collections import Counter

from clipcheck import subjects
from clipcheck.fixtures import registry
from clipcheck.fixtures.case_runner import CaseRunner, LoadedImplementation, load_implementation, start_launcher
from clipcheck.fixtures.running import run_case
from clipcheck.fixtures.selection import Selection
from clipcheck.fixtures.trained.cases import TrainedCase
from clipcheck.fixtures.trained.combined import built_in_trainer_takes
from clipcheck.runners.devices import Target

_TRAINER = "clipcheck.fixtures.trained.trainer:TorchTrainer"


def main() -> int:
    """Print the table, and return the exit code."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--case", nargs="+", default=["trained/*"])
    options = parser.parse_args()
    target, root = Target("cpu", "gloo"), start_launcher()
    runner = CaseRunner(target, 0, timeout=600, bitwise=False)
    control, trainer = (load_implementation(root, each, target) for each in subjects.resolve(["control", _TRAINER]))
    selection = Selection(patterns=tuple(options.case))
    offered = [case for case in registry.all_cases(selection, for_trainer=True) if isinstance(case, TrainedCase)]
    impls: dict[registry.AnyCase, LoadedImplementation] = {c: trainer for c in offered if built_in_trainer_takes(c)}
    impls |= dict.fromkeys(registry.all_cases(selection), control)
    used: dict[tuple[str, str], float] = {}
    widest: dict[tuple[str, str], float] = {}
    statuses: Counter[str] = Counter()
    for case in sorted(impls, key=lambda case: (case.layout.axes, impls[case] is control)):
        for seed in range(options.seeds):
            runner.seed = seed
            result = run_case(runner, impls[case], case)
            statuses[result.status] += 1
            if result.status != "pass":
                print(f"false alarm: {case.id} --seed {runner.seed}: {result.failed or result.trouble}", flush=True)
            for name, check in result.checks.items():
                if check.bound:
                    key = (case.dtype, name)
                    used[key] = max(used.get(key, 0.0), (check.error or 0.0) / check.bound)
                    widest[key] = max(widest.get(key, 0.0), check.bound)
    runner.close()
    root.close()
    print(dict(statuses), "| dtype | check | largest share of the bound used | widest bound |", sep="\n")
    for key in sorted(used):
        print(f"| {key[0]} | `{key[1]}` | {used[key]:.0%} | {widest[key]:.1e} |")
    return 0 if set(statuses) == {"pass"} else 1


if __name__ == "__main__":
    raise SystemExit(main())
