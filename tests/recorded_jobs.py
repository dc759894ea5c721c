"""Records the training scripts in tests/jobs with the real commands."""

import itertools
import os
import shlex
import subprocess
import sys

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
    """Return the words that start a script, under torchrun unless `ranks` is 0."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *LOOPBACK] if ranks else []
    return [str(python), *launcher, str(ROOT / "tests/jobs" / script), *shlex.split(arguments)]


class JobRecorder:
    def __init__(self, folder):
        self.folder = folder
        self.environment = os.environ | VARIABLES | {"XDG_CACHE_HOME": str(folder / "cache")}
        self._recorded = {}
        self._numbers = itertools.count()

    def words(self, *arguments):
        return [sys.executable, "-m", "clipcheck", *map(str, arguments)]

    def clipcheck(self, *arguments, **variables):
        environment = self.environment | variables
        return subprocess.run(self.words(*arguments), env=environment, capture_output=True, text=True, timeout=500)

    def record(self, command, *options):
        """Return the folder of the job's first three steps."""
        key = (*command, *options)
        if key not in self._recorded:
            folder = self.folder / f"job{next(self._numbers)}"
            done = self.clipcheck("record", "--out", folder, "--steps=3", *options, "--", *command)
            assert done.returncode in (0, 1, 5), done.stdout + done.stderr
            self._recorded[key] = folder
        return self._recorded[key]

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
        found = [" ".join([cause["kind"], *cause.get("axes", ())]) for cause in result.get("causes", ())]
        assert (code, found) == (int(bool(causes)), causes), result
        assert {"norm", "synced", "parity"} <= result["checks"].keys() or "by-hand" in command
        return result
