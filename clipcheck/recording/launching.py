"""Runs a user's command with the recorder in its Python processes, and stops it once it has recorded enough."""

import collections
import contextlib
import dataclasses
import functools
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import psutil

from clipcheck.core.command_line import sigterm_interrupts
from clipcheck.core.endings import Ending
from clipcheck.core.errors import InputError
from clipcheck.core.recording_format import FORMAT, LAUNCH_VARIABLE, REFUSED_FILE, UNRECORDED_FILE, Launch, Settings
from clipcheck.core.secrets import masked, masked_words
from clipcheck.core.simulated import what_is_lacking
from clipcheck.core.version import __version__
from clipcheck.recording import folders, guardian
from clipcheck.recording.progress import STRAGGLER_SECONDS, Progress
from clipcheck.recording.signals import Signals
from clipcheck.recording.status import JobStatus

_HERE = Path(__file__).resolve().parent
_TAIL_LINES = 60
_TAIL_CHUNKS = 512
_BEAT_SECONDS = 5
_TORCHRUN_TRACEBACK = re.compile(r"^Traceback .*\n(?:  .*\n)+\S+\.ChildFailedError: \n", re.MULTILINE)
"""This says only that a rank failed, and would crowd out that rank's own error."""
_ERROR = re.compile(r"(\[rank\d+\]: )?[\w.]*(Error|Exception): ")


class Launched(NamedTuple):
    """What became of a command."""

    ending: Ending
    tail: str
    """The last lines of its output, with secrets masked. They are never stored, since they may show training data."""


def launch(
    recording: Path,
    command: Sequence[str],
    settings: Settings,
    timeout: float | None = None,
    is_in_front: bool = False,
    keep_open: Sequence[int] = (),
    name: str = "job",
) -> Launched:
    """Record a command into a folder. No process of the job outlives this call, unless the job succeeded.

    A job that `is_in_front` runs as if it had been typed: its output is shown, and it gets this process's signals.
    Of any other, the progress is shown under its `name`.
    The descriptors in `keep_open` stay open until the job has ended, even if this process is killed first.
    """
    if shutil.which(command[0]) is None:
        raise InputError(
            f"there is no command {command[0]!r}. After `--`, give the words that start the job, as in "
            "`-- python train.py`. Set variables before `clipcheck`, or with `env`."
        )
    started = datetime.now(UTC).isoformat(timespec="seconds")
    record = Launch(
        FORMAT, __version__, masked_words(command), str(Path.cwd()), socket.gethostname(), started, settings
    )
    with folders.new_launch(recording, record) as folder:
        launched = _GuardedJob(folder, command, settings, is_in_front, keep_open).run(timeout, name)
        folders.end_launch(folder, launched.ending)
    if (folder / REFUSED_FILE).exists():
        raise InputError((folder / REFUSED_FILE).read_text(encoding="utf-8"))
    deadline = time.monotonic() + STRAGGLER_SECONDS
    while launched.ending.is_orderly and time.monotonic() < deadline:
        if not any(map(folders.is_running, folders.launches(recording))):
            break
        time.sleep(0.2)
    if not folder.exists():
        raise InputError(f"another job was recorded into {recording}, in place of this one. Give each its own folder.")
    return launched


def _tail(output: str) -> str:
    """Return the last lines, after the line that starts the last error if its message is longer than they are."""
    lines = _TORCHRUN_TRACEBACK.sub("", output).splitlines()
    errors = [number for number, line in enumerate(lines) if _ERROR.match(line)]
    is_cut_off = bool(errors) and errors[-1] < len(lines) - _TAIL_LINES
    return "\n".join([*([lines[errors[-1]], "..."] if is_cut_off else []), *lines[-_TAIL_LINES:]])


def _with_recorder(command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return the command and its environment. Where the command sets PYTHONPATH itself, that gets the recorder too."""
    inject = str(_HERE / "inject")
    words = list(command)
    if re.fullmatch(r"[\w/.@+-]+", inject):  # it needs no quotes in a shell
        words = [re.sub(r"(?<![\w$-])PYTHONPATH=", f"PYTHONPATH={inject}{os.pathsep}", word) for word in command]
    path = os.pathsep.join(filter(None, [inject, os.environ.get("PYTHONPATH")]))
    return words, {"PYTHONUNBUFFERED": "1", **os.environ, "PYTHONPATH": path}


class _GuardedJob:
    """One running command, under its guardian."""

    def __init__(
        self, folder: Path, command: Sequence[str], settings: Settings, is_in_front: bool, keep_open: Sequence[int]
    ) -> None:
        self._folder, self._command, self._settings, self._is_in_front = folder, command, settings, is_in_front
        self._chunks: collections.deque[bytes] = collections.deque(maxlen=_TAIL_CHUNKS)
        self._others = psutil.Process().children(recursive=True)
        words, environment = _with_recorder(command)
        if settings.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        (lifeline, self._lifeline), (output, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
        self._guardian = subprocess.Popen(
            [sys.executable, "-P", guardian.__file__, *map(str, (lifeline, output, errors)), *words],
            env=environment | {LAUNCH_VARIABLE: str(folder)},
            stdout=stdout,
            stderr=stderr,
            pass_fds=[lifeline, output, errors, *keep_open],
            start_new_session=not is_in_front,
        )
        for descriptor in (lifeline, stdout, stderr):
            os.close(descriptor)
        self._copiers = [
            threading.Thread(target=self._copy, args=ends, daemon=True) for ends in ((output, 1), (errors, 2))
        ]
        for copier in self._copiers:
            copier.start()

    def _copy(self, pipe: int, descriptor: int) -> None:
        """The pipe is always drained, so the job never waits for a reader that has gone."""
        while chunk := os.read(pipe, 1 << 14):
            self._chunks.append(chunk)
            with contextlib.suppress(OSError):
                while chunk and self._is_in_front:
                    chunk = chunk[os.write(descriptor, chunk) :]
        os.close(pipe)

    def run(self, timeout: float | None, name: str) -> Launched:
        started = time.monotonic()
        guardian.adopt_orphans(True)
        try:
            ending = self._run_in_front(timeout) if self._is_in_front else self._run_behind(timeout, name)
            if self._guardian.returncode < 0:  # it was killed, and has left the job to this process
                guardian.Descendants(self._others).end()
                ending = Ending("interrupted")
        finally:
            guardian.adopt_orphans(False)
            os.close(self._lifeline)
        for copier in self._copiers:
            copier.join(1)
        output = b"".join(list(self._chunks)).decode(errors="replace")
        lacking = what_is_lacking(output) if self._settings.device == "sim" and ending.how == "failed" else ""
        seconds = round(time.monotonic() - started, 2)
        ending = dataclasses.replace(ending, seconds=seconds, not_simulated=masked(lacking, self._command))
        return Launched(ending, masked(_tail(output), self._command))

    def _run_in_front(self, timeout: float | None) -> Ending:
        with contextlib.closing(Signals(self._command)) as signals:
            ending = self._finish(self._watch(timeout, functools.partial(self._pass_on, signals)))
        return Ending("interrupted") if signals.has_interrupted and ending.how != "stopped" else ending

    def _pass_on(self, signals: Signals) -> None:
        for number in signals.take_own():
            self._order(number)

    def _run_behind(self, timeout: float | None, name: str) -> Ending:
        status = JobStatus(name, self._folder, self._settings.steps or 0)
        try:
            with sigterm_interrupts(), contextlib.closing(status):
                return self._finish(self._watch(timeout, status.show))
        except KeyboardInterrupt:
            return self._finish(Ending("interrupted"))

    def _order(self, order: int) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._lifeline, bytes([order]))

    def _finish(self, ending: Ending) -> Ending:
        """Have the guardian end whatever still runs, and wait for that."""
        self._order(guardian.STOP if ending.how == "stopped" else guardian.END)
        while True:
            try:
                self._guardian.wait(_BEAT_SECONDS)
                return ending
            except subprocess.TimeoutExpired:
                folders.beat(self._folder)

    def _watch(self, timeout: float | None, meanwhile: Callable[[], None]) -> Ending:
        """Return once the job has ended, or should."""
        progress = Progress(self._folder, self._guardian.pid, has_timeout=timeout is not None)
        started = beaten = time.monotonic()
        while (code := self._guardian.poll()) is None:
            meanwhile()
            if self._settings.steps is not None:
                if why := progress.why_unrecorded():
                    with contextlib.suppress(OSError):
                        (self._folder / UNRECORDED_FILE).write_text(why, encoding="utf-8", errors="replace")
                if why or progress.has_enough():
                    return Ending("stopped")
            if timeout is not None and time.monotonic() > started + timeout:
                return Ending("timed out")
            if time.monotonic() > beaten + _BEAT_SECONDS:
                folders.beat(self._folder)
                beaten = time.monotonic()
            time.sleep(0.1)
        if code and progress.is_done_here():
            return Ending("stopped")  # another node stopped first, and took the rendezvous with it
        if code and progress.is_past_its_steps():
            return Ending("stopped", code)  # a job may rightly refuse the probe's gradients
        return Ending("failed" if code else "finished", code)
