"""Runs the catalogue of wrong implementations, and prints whether each is caught, by what, and its diagnosis.

python -m matrix.faults [NAME ...] [--whole-layout]

Each fault runs on the case that is named for it. With --whole-layout it also runs every quick case on that
case's layout, counts the causes given there, and shows one case for each further cause.
"""

import argparse
from collections import Counter

from clipcheck import subjects
from clipcheck.core.layouts import Layout
from clipcheck.core.results import Result
from clipcheck.faults import catalogue
from clipcheck.fixtures import registry
from clipcheck.fixtures.case_runner import CaseRunner, LoadedImplementation, load_implementation, start_launcher
from clipcheck.fixtures.running import run_case
from clipcheck.fixtures.selection import Selection
from clipcheck.runners.devices import choose_target
from clipcheck.runners.launcher import Launcher


def _kinds(result: Result) -> list[str]:
    """Return the kinds of the result's causes, the first cause first."""
    kinds = [result.cause, *(cause.kind for cause in result.causes)]
    return [kind for kind in dict.fromkeys(kinds) if kind]


def _print_whole_layout(runner: CaseRunner, impl: LoadedImplementation, layout: Layout, expected: str) -> None:
    results = [run_case(runner, impl, case) for case in registry.all_cases(Selection("quick", (layout,)))]
    counts = Counter(kind for result in results for kind in _kinds(result))
    print(f"    on the whole layout: {dict(counts)}")
    for kind in sorted(counts.keys() - {expected}):
        example = next(result for result in results if kind in _kinds(result))
        print(f"    also [{kind}] on {example.id}: {example.diagnosis}")


def main() -> int:
    """Run the chosen faults, and return 1 unless each was caught and has the right cause first."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--whole-layout", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - catalogue().keys():
        parser.error(f"no fault is named {unknown.pop()}. There are: {', '.join(catalogue())}")
    root = start_launcher()
    runners = {
        device: CaseRunner(choose_target(device, None, gpus=8), seed=0, timeout=60, bitwise=False)
        for device in ("cpu", "sim")
    }
    faults = [catalogue()[name] for name in options.names or catalogue()]
    caught = named = 0
    for fault in faults:
        runner, case = runners[fault.device], registry.find(fault.shown_by)
        impl = load_implementation(root, subjects.resolve([f"fault:{fault.name}"])[0], runner.target)
        assert case is not None
        result = run_case(runner, impl, case)
        verdict = "SURVIVED"
        if result.problems:
            caught += 1
            verdict = f"caught by {', '.join(result.problems)}"
        causes = ", ".join(_kinds(result))
        if result.cause == fault.cause:
            named += 1
        else:
            causes += f", SHOULD BE {fault.cause}"
        print(f"{fault.name}: {verdict}, on {case.id}\n    [{causes}] {result.diagnosis}", flush=True)
        if options.whole_layout and case.suite != "trained":
            _print_whole_layout(runner, impl, case.layout, fault.cause)
        runner.release()
        Launcher(impl.loaded_at).end()
    for runner in runners.values():
        runner.close()
    root.close()
    print(f"{len(faults)} faults, {caught} caught, {named} given the right cause")
    return 0 if caught == named == len(faults) else 1


if __name__ == "__main__":
    raise SystemExit(main())
