"""Measures how much longer a failing run takes for its diagnosis.

python -m benchmarks.diagnosis [IMPL ...]
"""

import sys

from benchmarks import launching

IMPLS = [
    "control",
    "torch",
    "fault:summed-over-replicas",
    "fault:vectors-left-out",
    "fault:norm-in-bf16",
    "fault:clip-not-applied",
]


def main() -> None:
    """Print one row of the table for each implementation."""
    print("| implementation | failures | probes | the rest | ratio |")
    for impl in sys.argv[1:] or IMPLS:
        seen = launching.suite("suites/", "--profile=quick", "--no-known", "--tb=no", f"--impl={impl}")
        rest = seen["seconds"] - seen["probes"]
        cells = [f"`{impl}`", seen["failed"], f"{seen['probes']:.1f} s", f"{rest:.1f} s"]
        print("|", " | ".join(map(str, cells)), f"| {seen['seconds'] / rest:.2f} |", flush=True)


if __name__ == "__main__":
    main()
