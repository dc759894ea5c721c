"""Runs a user's command with the recorder in its Python processes, and stops it once it has recorded enough."""

import collections
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, NamedTuple

from clipcheck.core.errors import InputError, cannot_write
from clipcheck.core.simulated import what_is_lacking
from clipcheck.core.version import __version__
from clipcheck.recording import folders
from clipcheck.recording.records import (
    ENDING_FILE,
    FORMAT,
    LAUNCH_VARIABLE,
    REFUSED_FILE,
    Ending,
    Launch,
    Settings,
    to_json,
)

_HERE = Path(__file__).resolve().parent
_TAIL_LINES = 60
_TAIL_CHUNKS = 512
_TORCHRUN_TRACEBACK = re.compile(r"^Traceback .*\n(?:  .*\n)+\S+\.ChildFailedError: \n", re.MULTILINE)
"""This says only that a rank failed, and would crowd out that rank's own error."""
_ERROR = re.compile(r"(\[rank\d+\]: )?[\w.]*(Error|Exception): ")
_QUIET_SECONDS = 3
"""Once this node's ranks have all made their last step, they get this long to log it."""
_STRAGGLER_SECONDS = 60
"""Ranks get this long to catch up with one that waits to be stopped, and other nodes to end their launches."""


class Launched(NamedTuple):
    """What became of a command."""

    ending: Ending
    tail: str
    """The last lines of its output. They are never written to disk, since they may show training data."""


def launch(
    recording: Path,
    command: Sequence[str],
    settings: Settings,
    timeout: float | None = None,
    shows_output: bool = False,
    directory: str | None = None,
    keep_open: Sequence[int] = (),
) -> Launched:
    """Record a command into a folder. No process of the job outlives this call, unless the job succeeded.

    The descriptors in `keep_open` stay open until the job has ended, even if this process is killed first.
    """
    if directory is None and shutil.which(command[0]) is None:
        raise InputError(
            f"there is no command {command[0]!r}. After `--`, give the words that start the job, as in "
            "`-- python train.py`. Set variables before `clipcheck`, or with `env`."
        )
    started = datetime.now(UTC).isoformat(timespec="seconds")
    record = Launch(
        FORMAT, __version__, tuple(command), directory or str(Path.cwd()), socket.gethostname(), started, settings
    )
    with folders.new_launch(recording, record) as folder:
        launched = _Job(folder, record, shows_output, keep_open).run(timeout)
        try:
            (folder / ENDING_FILE).write_text(to_json(launched.ending), encoding="utf-8")
        except OSError as error:
            raise cannot_write(folder, error) from error
    if (folder / REFUSED_FILE).exists():
        raise InputError((folder / REFUSED_FILE).read_text(encoding="utf-8"))
    deadline = time.monotonic() + _STRAGGLER_SECONDS
    while launched.ending.is_orderly and time.monotonic() < deadline:
        if not any(map(folders.is_running, folders.launches(recording))):
            break
        time.sleep(0.2)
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


@contextlib.contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


class _Job:
    """One running command, under its guardian."""

    def __init__(self, folder: Path, record: Launch, shows_output: bool, keep_open: Sequence[int]) -> None:
        self._folder, self._settings, self._shows_output = folder, record.settings, shows_output
        self._chunks: collections.deque[bytes] = collections.deque(maxlen=_TAIL_CHUNKS)
        self._is_listening = True
        self._first_parked: float | None = None
        words, environment = _with_recorder(record.command)
        if record.settings.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        lifeline, self._lifeline = os.pipe()
        self._guardian = subprocess.Popen(
            [sys.executable, "-P", str(_HERE / "guardian.py"), str(lifeline), *words],
            cwd=record.directory,
            env=environment | {LAUNCH_VARIABLE: str(folder)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[lifeline, *keep_open],
            start_new_session=True,
        )
        os.close(lifeline)
        pipes = ((self._guardian.stdout, 1), (self._guardian.stderr, 2))
        self._copiers = [threading.Thread(target=self._copy, args=pipe, daemon=True) for pipe in pipes]
        for copier in self._copiers:
            copier.start()

    def _copy(self, pipe: IO[bytes], descriptor: int) -> None:
        """The pipe is always drained, so the job never waits for a reader that has gone."""
        while chunk := os.read(pipe.fileno(), 1 << 14):
            if self._is_listening:
                self._chunks.append(chunk)
            with contextlib.suppress(OSError):
                while chunk and self._is_listening and self._shows_output:
                    chunk = chunk[os.write(descriptor, chunk) :]
        pipe.close()

    def run(self, timeout: float | None) -> Launched:
        started = time.monotonic()
        try:
            with _sigterm_interrupts():
                ending = self._wait(started + timeout if timeout else None)
        except KeyboardInterrupt:
            ending = Ending("interrupted")
        if ending.how == "stopped":
            time.sleep(0.1)  # for the ranks' last lines
            self._is_listening = False  # torchrun would report the stop as a failure
            with contextlib.suppress(OSError):
                os.write(self._lifeline, b"!")
        os.close(self._lifeline)
        self._guardian.wait()
        for copier in self._copiers:
            copier.join(1)
        output = b"".join(list(self._chunks)).decode(errors="replace")
        lacking = what_is_lacking(output) if self._settings.device == "sim" and ending.how == "failed" else ""
        ending = Ending(ending.how, ending.code, round(time.monotonic() - started, 2), lacking)
        return Launched(ending, _tail(output))

    def _wait(self, deadline: float | None) -> Ending:
        beaten = time.monotonic()
        while (code := self._guardian.poll()) is None:
            if self._settings.steps is not None and self._has_enough():
                return Ending("stopped")
            if deadline is not None and time.monotonic() > deadline:
                return Ending("timed out")
            if time.monotonic() > beaten + 5:
                folders.beat(self._folder)
                beaten = time.monotonic()
            time.sleep(0.1)
        if code and self._first_parked is not None and self._ranks("jsonl") <= self._ranks("done"):
            return Ending("stopped")  # another node stopped first, and took the rendezvous with it
        return Ending("failed" if code else "finished", code)

    def _ranks(self, suffix: str) -> set[str]:
        return {file.stem for file in self._folder.glob(f"rank-*.{suffix}")}

    def _world_size(self) -> int:
        with next(self._folder.glob("rank-*.parked")).with_suffix(".jsonl").open("rb") as file:
            return json.loads(file.readline())["process"]["world_size"]

    def _has_enough(self) -> bool:
        parked = self._ranks("parked")
        if not parked:
            return False
        self._first_parked = self._first_parked or time.monotonic()
        waited, ranks = time.monotonic() - self._first_parked, self._ranks("jsonl")
        if ranks <= parked and len(list(self._folder.parent.glob("launch-*/rank-*.parked"))) >= self._world_size():
            return True
        return waited > (_QUIET_SECONDS if ranks <= parked | self._ranks("done") else _STRAGGLER_SECONDS)
