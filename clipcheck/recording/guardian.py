"""Runs a job, and ends all its processes when it fails or when clipcheck lets go of it, even by being killed.

    python guardian.py LIFELINE COMMAND...

LIFELINE is the descriptor of a pipe. The job is ended when the pipe closes, and in a hurry if a byte came first.
torchrun gives each rank a session of its own, so no process group holds them all.
"""

import contextlib
import ctypes
import os
import select
import subprocess
import sys
import time

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS, _HURRIED_SECONDS = 30, 3
_CANNOT_RUN = 127


def _descendants(known: set[psutil.Process]) -> set[psutil.Process]:
    """Where orphans do not come to this process, only those that were seen earlier can be found."""
    alive = set()
    for process in known | set(psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.add(process)
    return alive


def _end(known: set[psutil.Process], grace: float) -> None:
    """Ask each process once to end, and kill those that are left after `grace` seconds."""
    asked: set[psutil.Process] = set()
    started = time.monotonic()
    while (known := _descendants(known)) and time.monotonic() < started + grace + _GRACE_SECONDS:
        for process in known:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > started + grace:
                    process.kill()
                elif process not in asked:
                    process.terminate()
        asked |= known
        time.sleep(0.05)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main(lifeline: int, command: list[str]) -> int:
    """Return the job's exit code as a shell would. What a successful job leaves running is left alone."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        job = subprocess.Popen(command)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        return _CANNOT_RUN
    known: set[psutil.Process] = set()
    while job.poll() is None:
        if select.select([lifeline], [], [], 0.1)[0]:
            _end(known, _HURRIED_SECONDS if os.read(lifeline, 1) else _GRACE_SECONDS)
            return 0
        if sys.platform != "linux":
            known = _descendants(known)
    if job.returncode:
        _end(known, _GRACE_SECONDS)
    return 128 - job.returncode if job.returncode < 0 else job.returncode


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
