"""Runs the commands with ranks that are forked from a process which has torch loaded, in a tenth of torchrun's time.

Only the launcher is replaced. A command is the number of ranks, a script and its arguments.
"""

import contextlib
import io
import multiprocessing
import os
import runpy
import socket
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
from clipcheck.recording import folders
from clipcheck.recording.launching import Launched
from tests.conftest import ROOT, read_lines
from tests.recorded_jobs import VARIABLES, causes_of

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.pipelining", "clipcheck.recording.rank.recorder", __name__]
)
MOST_SECONDS, STRAGGLER_SECONDS = 240, 15


def _rank(folder, rank, ranks, port, words):
    import atexit

    import torch

    torch.set_num_threads(1)
    output = os.open(folder / "output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1), os.dup2(output, 2)
    os.environ.update(VARIABLES, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    in_job.install(folder)
    sys.argv, sys.path[:0] = words, [str(Path(words[0]).parent)]
    runpy.run_path(words[0], run_name="__main__")
    atexit._run_exitfuncs()  # a forked process leaves without them


def _launch(recording, command, settings, *_, **__):
    import torch.distributed as dist

    ranks, *words = command[-1].split() if command[0] == "sh" else command
    launch = Launch(FORMAT, "", tuple(command), "", socket.gethostname(), datetime.now(UTC).isoformat(), settings)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with folders.new_launch(recording, launch) as folder:
        processes = [
            FORKS.Process(target=_rank, args=(folder, rank, int(ranks), store.port, words))
            for rank in range(int(ranks))
        ]
        for process in processes:
            process.start()
        ending = _wait(folder, processes)
        for process in processes:
            process.kill()
            process.join()
        folders.end_launch(folder, ending)
    return Launched(ending, (folder / "output.txt").read_text()[-3000:])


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
    """Return the words of a job in tests/jobs."""
    return [str(ranks), str(ROOT / "tests/jobs" / script), *arguments.split()]


def clipcheck(folder, command, *words):
    """Run a command that reports into a folder. Return its `code` and `output`, and the last job's `causes`."""
    option = "--out" if command == "record" else "--report-dir"
    with (
        mock.patch.object(trials, "launch", _launch),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(output),
    ):
        code = cli.main([command, option, str(folder), *words])
    result = read_lines(folder)[-2]
    assert "diagnosis_error" not in result, result["diagnosis_error"]
    return types.SimpleNamespace(code=code, output=output.getvalue(), result=result, causes=causes_of(result))


def check(folder, job, *options):
    return clipcheck(folder, "check", *options, "--", *job)


def parity(folder, reference, job, *options):
    return clipcheck(folder, "parity", f"--run=one={' '.join(reference)}", f"--run=job={' '.join(job)}", *options)
