"""Replays public bugs: a case or a job must fail on the faulty release with its cause, and pass on the fixed one.

`python -m matrix.findings` runs them. matrix/replays.toml lists them, and docs/findings.md shows them.
"""

import shlex
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

from clipcheck.core.results import BAD, Result
from clipcheck.reports import reading
from matrix.releases import run_module
from matrix.run import ROOT

_LOOPBACK = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


@dataclass(frozen=True)
class Replay:
    """Holds one public bug, and what shows it."""

    thread: str
    """This is the address of the issue or pull request."""
    cause: str
    """This is the kind of the first cause that the diagnosis must give."""
    wrong: str
    """This release has the bug."""
    right: str = ""
    """This one has the fix, if there is one."""
    impl: str = ""
    case: str = ""
    job: str = ""
    """In place of a case, this is a script in matrix/replay_jobs/, with its arguments."""
    ranks: int = 0
    fix: str = ""
    """These further arguments mend a job whose release needs them."""

    def words(self, has_fault: bool, report: str) -> list[str]:
        """Return the arguments of the clipcheck command that shows it."""
        options = ["--device=cpu", f"--report-dir={report}"]
        if not self.job:
            return ["run", "--no-known", f"--impl={self.impl}", f"--case={self.case}", *options]
        script, *arguments = shlex.split(self.job if has_fault else f"{self.job} {self.fix}")
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={self.ranks}", *_LOOPBACK]
        path = str(ROOT / "matrix/replay_jobs" / script)
        return ["check", *options, "--", "python", *(launcher if self.ranks > 1 else []), path, *arguments]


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
        done = run_module(release, "clipcheck", *replay.words(has_fault, folder))
        results = [result for _, result in reading.read(Path(folder).glob("results.jsonl"))]
    is_due = len(results) == 1 and agrees(replay, results[0], has_fault)
    verdict = (f"fails with {replay.cause}" if has_fault else "passes") if is_due else "UNEXPECTED"
    diagnoses = [result.diagnosis for result in results if result.diagnosis]
    print(f"{name} on {release}: {verdict}", *diagnoses, sep="\n    ", flush=True)
    if not is_due:
        print(done.stdout[-3000:], done.stderr[-1500:], flush=True)
    return is_due
