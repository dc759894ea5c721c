"""Watches a job that is to be stopped after some steps, for whether it has made them or can never be seen to."""

import contextlib
import json
import time
from pathlib import Path

import psutil

from clipcheck.core.recording_format import HOOKED_FILE, LAUNCH_FILE, NOT_LOADED_FILE
from clipcheck.core.secrets import masked_command

STRAGGLER_SECONDS = 60
"""Ranks get this long to catch up with one that waits to be stopped, and other nodes to end their launches."""
_QUIET_SECONDS = 3
"""Once this node's ranks have all made their last step, those of other nodes get this long."""
_SECONDS_WITHOUT_TORCH = 300


class Progress:
    """Reads the marks that the job's processes leave in the folder of their launch."""

    def __init__(self, folder: Path, guardian: int, has_timeout: bool) -> None:
        self._folder, self._guardian, self._has_timeout = folder, psutil.Process(guardian), has_timeout
        self._started = time.monotonic()
        self._first_parked: float | None = None
        self._unreached: set[psutil.Process] = set()

    def _ranks(self, suffix: str) -> set[str]:
        return {file.stem for file in self._folder.glob(f"rank-*.{suffix}")}

    def _world_size(self) -> int:
        with next(self._folder.glob("rank-*.parked")).with_suffix(".jsonl").open("rb") as file:
            return json.loads(file.readline())["process"]["world_size"]

    def _local_ranks(self) -> int:
        """Return how many ranks a launcher has running here, whether or not they have joined a process group."""
        local_ranks = set()
        for process in self._guardian.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                local_ranks.add(process.environ().get("LOCAL_RANK"))
        return len(local_ranks - {None})

    def has_enough(self) -> bool:
        """Return whether every rank waits to be stopped, or the others have had their time."""
        parked = self._ranks("parked")
        if not parked:
            return False
        self._first_parked = self._first_parked or time.monotonic()
        waited, ranks = time.monotonic() - self._first_parked, self._ranks("jsonl")
        world_size = self._world_size()
        if world_size == 1 and len(ranks) < self._local_ranks():  # others may yet train alone, as this one did
            return waited > STRAGGLER_SECONDS
        if ranks <= parked and len(list(self._folder.parent.glob("launch-*/rank-*.parked"))) >= world_size:
            return True
        return waited > (_QUIET_SECONDS if ranks <= parked | self._ranks("done") else STRAGGLER_SECONDS)

    def is_done_here(self) -> bool:
        """Return whether this node's ranks have all made their last step."""
        return bool(self._ranks("parked")) and self._ranks("jsonl") <= self._ranks("done")

    def is_past_its_steps(self) -> bool:
        """Return whether this node's ranks have all made the steps before the probe."""
        return bool(self._ranks("probing")) and self._ranks("jsonl") <= self._ranks("probing")

    def why_unrecorded(self) -> str:
        """Return why the job would run to its end unseen, if it would."""
        if (self._folder / HOOKED_FILE).exists():
            return ""
        earlier, self._unreached = self._unreached, set(filter(self._is_unreached, self._guardian.children(True)))
        for process in earlier & self._unreached:  # between its fork and its exec, any process looks like that
            with contextlib.suppress(psutil.Error):
                return f"`{masked_command(process.cmdline())[:200]}` loaded torch without the recorder"
        if not self._has_timeout and time.monotonic() > self._started + _SECONDS_WITHOUT_TORCH:
            return (
                f"none of its processes here imported torch in {_SECONDS_WITHOUT_TORCH} s, a limit that --timeout lifts"
            )
        return ""

    def _is_unreached(self, process: psutil.Process) -> bool:
        """A process that has the recorder holds the launch's file open."""
        try:
            if b"libtorch_python" not in Path(f"/proc/{process.pid}/maps").read_bytes():
                return False
            holds_file = any(file.path.endswith(f"{self._folder.name}/{LAUNCH_FILE}") for file in process.open_files())
        except (OSError, psutil.Error):
            return False
        return not holds_file or (self._folder / NOT_LOADED_FILE).exists()
