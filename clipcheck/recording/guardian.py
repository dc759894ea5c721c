"""Runs a job, and ends all its processes when it fails or when clipcheck lets go of it, even by being killed.

    python guardian.py LIFELINE OUTPUT ERRORS COMMAND...

The first three are the reading ends of pipes. Each byte on LIFELINE is STOP, END, or a signal for the job's first
process. If LIFELINE closes, clipcheck has died: the job is ended, and its OUTPUT and ERRORS are drained meanwhile.

The job stays in the process group in which this was started, and this process leaves it. torchrun gives each rank a
session of its own, so no process group holds them all.
"""

import contextlib
import ctypes
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection

import psutil

STOP, END = 254, 255
"""To stop a job is to kill it where it stands. To end it is to ask it first."""
PASSED_SIGNALS = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
)

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_GRACE_SECONDS = 30
_LONGEST_SAVE_SECONDS = 900
_CANNOT_RUN = 127
_NO_CHECKPOINT = re.compile(r"\.(log|txt|out|err|csv|tsv|jsonl?|lock|wandb)$|tfevents|^/dev/|/clipcheck-trials-")
"""A job keeps its logs open for good, and what a trial writes is thrown away."""
_CLEANERS = re.compile(r"resource_tracker|torch_shm_manager")
"""These free a job's shared memory once it has gone."""


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def adopt_orphans(is_wanted: bool) -> None:
    """Have descendants that lose their parent become children of this process, or no longer."""
    _prctl(_PR_SET_CHILD_SUBREAPER, is_wanted)


class Descendants:
    """The processes that descend from this one, apart from some others."""

    def __init__(self, others: Collection[psutil.Process] = ()) -> None:
        self._others = set(others)
        self._known: set[psutil.Process] = set()

    def alive(self) -> set[psutil.Process]:
        """Return them. Where orphans do not come to this process, only those that an earlier call saw are found."""
        seen, self._known = self._known | set(psutil.Process().children(recursive=True)), set()
        for process in seen - self._others:
            with contextlib.suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    self._known.add(process)
        return set(self._known)

    def end(self) -> None:
        """Ask each process once to end, and kill those that are left once they have had the time to save."""
        asked: set[psutil.Process] = set()

        def ask_newcomers() -> bool:
            alive = self.alive()
            _signal_all(alive - asked, signal.SIGTERM)
            asked.update(alive)
            return bool(alive)

        _wait_while(ask_newcomers)
        self.stop()

    def stop(self) -> None:
        """Kill every process once none is saving. All are frozen first, so that none can act on another's death."""
        self._wait_for_saves()
        frozen: set[psutil.Process] = set()
        while running := {process for process in self.alive() - frozen if not _is_a_cleaner(process)}:
            _signal_all(running, signal.SIGSTOP)
            frozen |= running
        _signal_all(frozen, signal.SIGKILL)
        _wait_while(self.alive)
        _signal_all(self.alive(), signal.SIGKILL)

    def wait_for_group(self, group: int) -> None:
        """Give those in a process group the time to act on a signal that they have all been sent."""

        def has_members() -> bool:
            for process in self.alive():
                with contextlib.suppress(ProcessLookupError):
                    if os.getpgid(process.pid) == group:
                        return True
            return False

        _wait_while(has_members)
        self._wait_for_saves()

    def _wait_for_saves(self) -> None:
        """Wait until no checkpoint is open for writing, or none that is open grows any more."""
        positions, deadline = self._write_positions(), time.monotonic() + _LONGEST_SAVE_SECONDS
        changed = time.monotonic()
        patience = _GRACE_SECONDS if positions else 0
        while time.monotonic() < min(changed + patience, deadline):
            time.sleep(0.1)
            if (now := self._write_positions()) != positions:
                positions, changed = now, time.monotonic()
            patience = _GRACE_SECONDS if positions else 1  # a checkpoint may have further files

    def _write_positions(self) -> dict[str, int]:
        positions = {}
        for process in self.alive() if sys.platform == "linux" else ():
            with contextlib.suppress(psutil.Error):
                for file in process.open_files():
                    if file.mode == "w" and file.fd > 2 and not _NO_CHECKPOINT.search(file.path):
                        positions[file.path] = file.position
        return positions


def _wait_while(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def _signal_all(processes: Collection[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _is_a_cleaner(process: psutil.Process) -> bool:
    try:
        return bool(_CLEANERS.search(" ".join(process.cmdline())))
    except psutil.Error:
        return False


def _drain(pipe: int) -> None:
    while os.read(pipe, 1 << 16):
        pass


def _pass_signals_to_parent() -> None:
    """Only clipcheck can tell whether the job has been sent a signal too."""
    parent = os.getppid()

    def pass_on(number: int, frame: object) -> None:
        if os.getppid() == parent:
            os.kill(parent, number)

    for number in PASSED_SIGNALS:
        signal.signal(number, pass_on)


def _guard(job: subprocess.Popen, group: int, lifeline: int, outputs: Collection[int]) -> int:
    descendants = Descendants()
    while job.poll() is None:
        if sys.platform != "linux":
            descendants.alive()
        if not select.select([lifeline], [], [], 0.05)[0]:
            continue
        order = os.read(lifeline, 1)
        if not order:
            for pipe in outputs:
                threading.Thread(target=_drain, args=[pipe], daemon=True).start()
        if not order or order[0] == END:
            descendants.end()
            return 0
        if order[0] == STOP:
            descendants.stop()
            return 0
        job.send_signal(order[0])
    code = 128 - job.returncode if job.returncode < 0 else job.returncode
    if code - 128 in PASSED_SIGNALS and code - 128 != signal.SIGTERM:  # a shell has died of it, and its script saves
        descendants.wait_for_group(group)
    if code:
        descendants.end()
    return code


def main(lifeline: int, outputs: Collection[int], command: list[str]) -> int:
    """Return the job's exit code as a shell would. What a successful job leaves running is left alone."""
    adopt_orphans(True)
    try:
        job = subprocess.Popen(command, preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM))
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        return _CANNOT_RUN
    group = os.getpgrp()
    _pass_signals_to_parent()
    if group != os.getpid():
        os.setsid()
    code = _guard(job, group, lifeline, outputs)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return code


if __name__ == "__main__":
    _lifeline, *_outputs = map(int, sys.argv[1:4])
    sys.exit(main(_lifeline, _outputs, sys.argv[4:]))
