"""Runs the commands with ranks that are forked from a process which has torch loaded, in a tenth of torchrun's time.

Only the launcher is replaced. A job is a script, alone or under torchrun, as `recorded_jobs.job` words it.
"""

import contextlib
import dataclasses
import gc
import io
import multiprocessing
import os
import runpy
import shlex
import socket
import subprocess
import sys
import time
import types
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

from clipcheck import cli, in_job
from clipcheck.aligning import trials
from clipcheck.core.endings import Ending
from clipcheck.core.recording_format import FORMAT, Launch
from clipcheck.core.simulated import what_is_lacking
from clipcheck.recording import folders
from clipcheck.recording.launching import Launched
from tests.conftest import read_lines
from tests.recorded_jobs import LOOPBACK, VARIABLES, JobRecorder, causes_of, job

FORKS = multiprocessing.get_context("forkserver")
OF_TORCH = (
    "_dynamo",
    "_inductor.compile_fx",
    "distributed.pipelining",
    "distributed.fsdp",
    "distributed.tensor.parallel",
)
OF_CLIPCHECK = ("recording.rank.hooks", "recording.rank.recorder", "aligning.rank.trial")
FORKS.set_forkserver_preload(
    [*(f"torch.{name}" for name in OF_TORCH), *(f"clipcheck.{name}" for name in OF_CLIPCHECK), __name__]
)
MOST_SECONDS, STRAGGLER_SECONDS = 240, 15


def _rank(folder, rank, ranks, port, words, is_recorded):
    import atexit

    import torch

    gc.freeze()  # a collection would copy every page of the parent
    torch.set_num_threads(1)
    output = os.open(folder / "output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1), os.dup2(output, 2)
    os.environ.update(VARIABLES, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    if is_recorded:
        in_job.install(folder)
    sys.argv, sys.path[:0] = words, [str(Path(words[0]).parent)]
    runpy.run_path(words[0], run_name="__main__")
    atexit._run_exitfuncs()  # a forked process leaves without them


def _ranks_and_script(command):
    _, *words = shlex.split(command[-1]) if command[0] == "sh" else command
    if words[:2] != ["-m", "torch.distributed.run"]:
        return 1, words
    return int(words[2].removeprefix("--nproc-per-node=")), words[3 + len(LOOPBACK) :]


def run(folder, command, is_recorded=False):
    """Run a job until it ends or parks. Return its ending, and what it printed."""
    import torch.distributed as dist

    ranks, words = _ranks_and_script(command)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    processes = []
    for rank in range(ranks):
        processes.append(FORKS.Process(target=_rank, args=(folder, rank, ranks, store.port, words, is_recorded)))
        processes[-1].start()
    ending = _wait(folder, processes)
    for process in processes:
        process.kill()
        process.join()
    return ending, (folder / "output.txt").read_text()


def _launch(recording, command, settings, *_, **__):
    launch = Launch(FORMAT, "", tuple(command), "", socket.gethostname(), datetime.now(UTC).isoformat(), settings)
    with folders.new_launch(recording, launch) as folder:
        ending, output = run(folder, command, is_recorded=True)
        if settings.device == "sim" and ending.how == "failed":
            ending = dataclasses.replace(ending, not_simulated=what_is_lacking(output))
        folders.end_launch(folder, ending)
    return Launched(ending, output[-3000:])


def _wait(folder, processes):
    deadline = time.monotonic() + MOST_SECONDS
    while time.monotonic() < deadline:
        codes = [process.exitcode for process in processes]
        parked = [file.stat().st_mtime for file in folder.glob("*.parked")]
        if len(parked) == len(processes) or (parked and time.time() > min(parked) + STRAGGLER_SECONDS):
            return Ending("stopped")
        if any(codes):
            return Ending("failed", 1)
        if None not in codes:
            return Ending("finished")
        time.sleep(0.02)
    return Ending("timed out")


def warm_job(script, ranks, arguments=""):
    """Return the words of a job in tests/jobs. One rank needs no torchrun."""
    return job(script, ranks if ranks > 1 else 0, arguments)


def _in_this_process(words):
    with (
        mock.patch.object(trials, "launch", _launch),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        code = cli.main(words)
    return subprocess.CompletedProcess(words, code, stdout.getvalue(), stderr.getvalue())


class WarmRecorder(JobRecorder):
    def clipcheck(self, *arguments):
        return _in_this_process(list(map(str, arguments)))


def clipcheck(folder, command, *words):
    """Run a command that reports into a folder. Return its `code` and `output`, and the last job's `causes`."""
    done = _in_this_process([command, "--out" if command == "record" else "--report-dir", str(folder), *words])
    result, output = read_lines(folder)[-2], done.stderr + done.stdout
    assert "diagnosis_error" not in result, result["diagnosis_error"]
    return types.SimpleNamespace(code=done.returncode, output=output, result=result, causes=causes_of(result))


def check(folder, job, *options):
    return clipcheck(folder, "check", *options, "--", *job)


def parity(folder, reference, job, *options):
    return clipcheck(folder, "parity", f"--run=one={shlex.join(reference)}", f"--run=job={shlex.join(job)}", *options)
