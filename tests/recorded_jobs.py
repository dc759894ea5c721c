"""Records the training scripts in tests/jobs with the real commands."""

import functools
import itertools
import os
import shlex
import subprocess
import sys

from matrix.run import build, read
from tests.conftest import ROOT, read_lines

LOOPBACK = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "DS_BUILD_OPS": "0",
}


def job(script, ranks=0, arguments="", python=sys.executable):
    """Return the words that start a script, or "-m" and a module, under torchrun unless `ranks` is 0."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *LOOPBACK] if ranks else []
    target = script.split() if str(script).startswith("-m ") else [str(ROOT / "tests/jobs" / script)]
    return [str(python), *launcher, *target, *shlex.split(arguments)]


def causes_of(result):
    return [" ".join([cause["kind"], *cause.get("axes", ())]) for cause in result.get("causes", ())]


def planted(bug, command):
    """Return the command with a bug of tests/jobs/planted/ in its ranks."""
    return ["env", f"PLANTED={bug}", f"PYTHONPATH={ROOT / 'tests/jobs/planted'}", *command] if bug else command


@functools.cache
def python_of(environment):
    """Return the Python of a pinned environment, from matrix/environments or tests/jobs/environments."""
    own = ROOT / "tests/jobs/environments"
    return build(read(environment, own) if (own / f"{environment}.toml").exists() else read(environment))


class JobRecorder:
    def __init__(self, folder):
        self.folder = folder
        self.environment = os.environ | VARIABLES
        self._recorded = {}
        self._numbers = itertools.count()

    def words(self, *arguments):
        return [sys.executable, "-m", "clipcheck", *map(str, arguments)]

    def clipcheck(self, *arguments, cwd=None, **variables):
        environment = self.environment | variables
        words = self.words(*arguments)
        return subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True, timeout=500)

    def record(self, command, *options):
        """Return the folder of the job's first three steps."""
        key = (*command, *options)
        if key not in self._recorded:
            folder = self.folder / f"job{next(self._numbers)}"
            done = self.clipcheck("record", "--out", folder, "--steps=3", *options, "--", *command)
            assert done.returncode in (0, 1, 5), done.stdout + done.stderr
            self._recorded[key] = folder
        return self._recorded[key]

    def parity(self, reference, command, *options, **arguments):
        """Return the finished command, with `result` for the job's result and `causes` as `check` takes them."""
        runs = [f"--run={name}={shlex.join(words)}" for name, words in (("one", reference), ("job", command))]
        return self._judged("parity", *runs, *options, **arguments)

    def check_alone(self, command, *options, **arguments):
        """The same for `clipcheck check`."""
        return self._judged("check", *options, "--", *command, **arguments)

    def _judged(self, command, *words, **arguments):
        report = self.folder / f"report{next(self._numbers)}"
        done = self.clipcheck(command, "--report-dir", report, *words, **arguments)
        done.output, done.report = done.stdout + done.stderr, report
        done.result = read_lines(report)[-2] if (report / "results.jsonl").exists() else {}
        done.causes = causes_of(done.result)
        return done

    def compare(self, *folders):
        """Return the exit code, and the result of the last recording. The first must be right."""
        report = self.folder / f"report{next(self._numbers)}"
        done = self.clipcheck("compare", *folders, "--report-dir", report)
        _, first, *_, last, _ = read_lines(report)
        assert first["status"] == "pass", done.stdout
        return done.returncode, last

    def check(self, reference, command, causes, *options):
        """Assert that a job has just these causes, each given as its kind and its axes, or passes if there are none."""
        code, result = self.compare(self.record(reference), self.record(command, *options))
        assert (code, causes_of(result)) == (int(bool(causes)), causes), result
        assert {"norm", "synced", "parity"} <= result["checks"].keys() or "by-hand" in command
        return result
