"""Replays public bugs: one case must fail on the faulty release with the stated cause, and pass on the fixed one.

`python -m matrix.findings` runs them. matrix/replays.toml lists them, and docs/replays.md shows them.
"""

import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

from clipcheck.core.results import BAD, Result
from clipcheck.reports import reading
from matrix.releases import run_module
from matrix.run import ROOT


@dataclass(frozen=True)
class Replay:
    """Holds one public bug, and what shows it."""

    thread: str
    """This is the address of the issue or pull request."""
    impl: str
    case: str
    cause: str
    """This is the kind of the first cause that the diagnosis must give."""
    wrong: str
    """This release has the bug."""
    right: str
    """This one has the fix."""


def read_replays() -> dict[str, Replay]:
    """Return every replay, by name."""
    return {name: Replay(**row) for name, row in tomllib.loads((ROOT / "matrix/replays.toml").read_text()).items()}


def agrees(replay: Replay, result: Result, has_fault: bool) -> bool:
    """Return whether the case ended as it must. One that was not judged shows neither the bug nor its fix."""
    return result.status in BAD and result.cause == replay.cause if has_fault else result.status == "pass"


def confirm(name: str, replay: Replay, has_fault: bool) -> bool:
    """Run the case on the faulty release or on the fixed one, print how it ended, and return whether it agrees."""
    release = replay.wrong if has_fault else replay.right
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--impl={replay.impl}", f"--case={replay.case}", f"--report-dir={folder}"]
        done = run_module(release, "clipcheck", "run", "--no-known", "--device=cpu", *options)
        results = [result for _, result in reading.read(Path(folder).glob("results.jsonl"))]
    is_due = len(results) == 1 and agrees(replay, results[0], has_fault)
    verdict = (f"fails with {replay.cause}" if has_fault else "passes") if is_due else "UNEXPECTED"
    diagnoses = [result.diagnosis for result in results if result.diagnosis]
    print(f"{name} on {release}: {verdict}", *diagnoses, sep="\n    ", flush=True)
    if not is_due:
        print(done.stdout[-3000:], done.stderr[-1500:], flush=True)
    return is_due
