"""Runs the jobs of one command, with a private folder for what they keep and for what they would write."""

import dataclasses
import itertools
import os
import pickle
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from clipcheck.aligning.records import INSTRUCTIONS_FILE, LOG_SUFFIX, Event, Instructions, read_log
from clipcheck.core.errors import cannot_write
from clipcheck.core.recording_format import Settings
from clipcheck.core.recordings import Recording
from clipcheck.recording.launching import Launched, launch
from clipcheck.recording.reading import read_recording

Kind = TypeVar("Kind")


@dataclass(frozen=True)
class TrialRun:
    """One run of a command."""

    launched: Launched
    recording: Recording
    logs: list[list[Event]]
    """What each rank logged, in the order of the recording's ranks."""
    command: Sequence[str]
    """The words that started it, as they were typed. The recording has them without their secrets."""
    settings: Settings
    """What it was asked to record."""

    def events(self, kind: type[Kind]) -> Iterator[tuple[int, Kind]]:
        """Yield the events of one kind, each with its rank."""
        for rank, log in enumerate(self.logs):
            for event in log:
                if isinstance(event, kind):
                    yield rank, event


class Trials:
    """Only this user can read the folder. A process of its own removes it once this one and every job have ended."""

    def __init__(self, timeout: float | None, is_in_front: bool = False) -> None:
        self._timeout, self._is_in_front, self._numbers = timeout, is_in_front, itertools.count()
        try:
            self._folder = Path(tempfile.mkdtemp(prefix="clipcheck-trials-")).resolve()
        except OSError as error:
            raise cannot_write("a temporary folder", error) from error
        lifeline, self._lifeline = os.pipe()
        script = 'trap "" HUP INT TERM; read -r _; chmod -R u+rwx "$0"; rm -rf "$0"'
        self._cleaner = subprocess.Popen(["sh", "-c", script, self._folder], stdin=lifeline, start_new_session=True)
        os.close(lifeline)

    def close(self) -> None:
        """Remove the folder."""
        os.close(self._lifeline)
        self._cleaner.wait()

    def new_folder(self) -> Path:
        """Return an empty folder inside the private one."""
        folder = self._folder / str(next(self._numbers))
        folder.mkdir()
        return folder

    @contextmanager
    def store(self) -> Iterator[Path]:
        """Return a context with a folder for weights and batches, which is removed as it ends."""
        folder = self.new_folder()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def run(
        self, recording: Path, name: str, command: Sequence[str], settings: Settings, instructions: Instructions | None
    ) -> TrialRun:
        """Record a command. Without instructions it runs exactly as typed, and may write what it likes."""
        folder = self.new_folder()
        settings = dataclasses.replace(settings, trial="", probes=False)
        if instructions is not None:
            try:
                (folder / INSTRUCTIONS_FILE).write_bytes(pickle.dumps(instructions))
            except OSError as error:
                raise cannot_write(folder, error) from error
            settings = dataclasses.replace(settings, trial=str(folder), probes=instructions.probes)
        label = name if recording.name == name else f"{name}, {recording.name}"
        launched = launch(recording, command, settings, self._timeout, self._is_in_front, [self._lifeline], label)
        recorded = read_recording(recording, name)
        paths = [folder / f"{rank.path.stem.split('-', 2)[2]}{LOG_SUFFIX}" for rank in recorded.ranks]
        logs = [list(read_log(path)) if path.exists() else [] for path in paths]
        shutil.rmtree(folder, ignore_errors=True)
        return TrialRun(launched, recorded, logs, command, settings)
