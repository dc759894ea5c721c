"""Gives exclusive use of devices, across all the workers and runs of one user on one machine.

A lease is a set of file locks, so it ends with the last process that holds it, however that ends. They are taken
with `flock` itself, since their descriptors are passed on to the ranks.
"""

import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO
from urllib.parse import quote

from filelock import FileLock

from clipcheck.runners.devices import Target, visible_gpus

_POLL_SECONDS = 0.02


class Lease:
    """Waits for any `count` of the devices. A holder must not ask for a second lease.

    Only the first in line may take devices, so a stream of small requests cannot starve a large one.
    """

    def __init__(self, devices: Sequence[str], count: int, folder: Path | None = None) -> None:
        if not 0 < count <= len(set(devices)):
            raise ValueError(f"cannot lease {count} of {len(set(devices))} devices")
        folder = folder or _private_folder()
        self._held: dict[str, IO[str]] = {}
        with FileLock(folder / f"line-{_digest(devices)}"):
            while not self._collect(devices, count, folder):
                time.sleep(_POLL_SECONDS)
        self.devices = [device for device in dict.fromkeys(devices) if device in self._held]

    def _collect(self, devices: Sequence[str], count: int, folder: Path) -> bool:
        """Take all the devices needed or none, so that two requests never hold half each."""
        for device in dict.fromkeys(devices):
            file = (folder / f"device-{quote(device, safe='')}").open("a")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                continue
            self._held[device] = file
            if len(self._held) == count:
                return True
        self.close()
        return False

    def descriptors(self) -> list[int]:
        """Return the descriptors of the locks. Any process that is sent these holds the lease too."""
        return [file.fileno() for file in self._held.values()]

    def close(self) -> None:
        """Give up this process's hold on the devices."""
        while self._held:
            self._held.popitem()[1].close()


def reserve(target: Target, ranks: int, run_folder: Path) -> Lease | None:
    """Wait for GPUs, and hide all others from the ranks to come: frameworks pick a GPU by LOCAL_RANK."""
    if not target.gpus:
        return None
    folder = run_folder if target.device == "sim" else None  # each run has simulated GPUs of its own
    lease = Lease(visible_gpus(target.gpus), min(ranks, target.gpus), folder)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(lease.devices)
    return lease


def _digest(devices: Sequence[str]) -> str:
    return hashlib.sha256(",".join(sorted(devices)).encode()).hexdigest()[:16]


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"clipcheck-leases-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user. Remove it, or set TMPDIR to another folder.")
    return folder
