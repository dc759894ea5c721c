"""Runs the catalogue of wrong implementations, and prints whether each is caught, by what, and its diagnosis.

python -m matrix.faults [NAME ...] [--whole-layout]

Each fault runs on the case that is named for it. With --whole-layout it also runs every quick case on that
case's layout, counts the causes given there, and shows one case for each further cause.
"""

import argparse
from collections import Counter

from clipcheck import subjects
from clipcheck.faults import catalogue
from clipcheck.fixtures import registry
from clipcheck.fixtures.case_runner import CaseRunner, load_implementation, start_launcher
from clipcheck.fixtures.running import run_case
from clipcheck.fixtures.selection import Selection
from clipcheck.runners.devices import choose_target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--whole-layout", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - catalogue().keys():
        parser.error(f"no fault is named {unknown.pop()}. There are: {', '.join(catalogue())}")
    root = start_launcher()
    benches = {
        device: CaseRunner(choose_target(device, None, gpus=8), seed=0, timeout=60, bitwise=False)
        for device in ("cpu", "sim")
    }
    faults = [catalogue()[name] for name in options.names or catalogue()]
    caught = named = 0
    for fault in faults:
        bench, case = benches[fault.device], registry.find(fault.shown_by)
        subject = load_implementation(root, subjects.resolve([f"fault:{fault.name}"])[0], bench.target)
        assert case is not None
        result = run_case(bench, subject, case)
        caught += bool(result.problems)
        named += result.cause == fault.cause
        verdict = f"caught by {', '.join(result.problems)}" if result.problems else "SURVIVED"
        cause = result.cause if result.cause == fault.cause else f"{result.cause}, SHOULD BE {fault.cause}"
        print(f"{fault.name}: {verdict}, on {case.id}\n    [{cause}] {result.diagnosis}", flush=True)
        if options.whole_layout and case.suite != "trained":
            others = [run_case(bench, subject, each) for each in registry.all_cases(Selection("quick", (case.layout,)))]
            causes = Counter(other.cause for other in others if other.cause)
            print(f"    on the whole layout: {dict(causes)}")
            for kind in causes.keys() - {fault.cause}:
                other = next(other for other in others if other.cause == kind)
                print(f"    also [{kind}] on {other.id}: {other.diagnosis}")
    for bench in benches.values():
        bench.close()
    root.close()
    print(f"{len(faults)} faults, {caught} caught, {named} given the right cause")
    return int(not caught == named == len(faults))


if __name__ == "__main__":
    raise SystemExit(main())
