"""The folder of a recording. Each launch has a folder of its own inside it, so those of several nodes can be joined."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from clipcheck.core.errors import cannot_write
from clipcheck.recording.records import ALIGNMENT_FILE, ENDING_FILE, LAUNCH_FILE, Launch, to_json

WEIGHTS = "initial-weights"
"""The folder of the whole initial weights, which exists once another run has started from them."""
NUDGED = "nudged-run"
"""The recording of the same job from weights that were moved by one rounding, if `parity` made one."""
FOLLOWING = "reference-run"
"""The recording of the reference with this job's weights and batches, if `parity` made one."""
WITH_DROPOUT = "dropout-run"
"""The recording of the same job with its dropout left on, if `parity` made one."""
SUGGESTED_DECLARATIONS = "declare.toml"
_DERIVED = (WEIGHTS, NUDGED, FOLLOWING, WITH_DROPOUT)
_HEARTBEAT_SECONDS = 60


def launches(recording: Path) -> list[Path]:
    """Return the folders of a recording's launches."""
    return sorted(file.parent for file in recording.glob(f"launch-*/{LAUNCH_FILE}"))


def is_running(folder: Path) -> bool:
    """Return whether a launch's `record` is still at work. Locks may not reach another node, so its heartbeat tells."""
    try:
        with (folder / LAUNCH_FILE).open("rb") as file:
            if (folder / ENDING_FILE).exists():
                return False
            if json.load(file)["host"] != socket.gethostname():
                return time.time() - os.fstat(file.fileno()).st_mtime < _HEARTBEAT_SECONDS
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (OSError, ValueError, KeyError):
        pass
    return False


@contextlib.contextmanager
def new_launch(recording: Path, launch: Launch) -> Iterator[Path]:
    """Make a launch's folder, in place of those that have ended. Other nodes' running launches are kept."""
    with contextlib.ExitStack() as stack:
        try:
            recording.mkdir(parents=True, exist_ok=True)
            for earlier in launches(recording):
                if not is_running(earlier):
                    for outdated in (earlier, *(recording / name for name in _DERIVED)):
                        shutil.rmtree(outdated, ignore_errors=True)
                    (recording / ALIGNMENT_FILE).unlink(missing_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=f"launch-{launch.host}-", dir=recording)).absolute()
            shutil.copymode(recording, folder)
            file = stack.enter_context((folder / "launch.tmp").open("w", encoding="utf-8"))
            file.write(to_json(launch))
            file.flush()
            with contextlib.suppress(OSError):  # a file system without locks
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            Path(file.name).rename(folder / LAUNCH_FILE)
        except OSError as error:
            raise cannot_write(recording, error) from error
        with contextlib.suppress(OSError):
            _receipt(folder).parent.mkdir(parents=True, exist_ok=True)
            _receipt(folder).touch()
        yield folder


def beat(folder: Path) -> None:
    """Show other nodes that this launch is running."""
    with contextlib.suppress(OSError):
        os.utime(folder / LAUNCH_FILE)


def was_run_by_this_user(folder: Path) -> bool:
    """Return whether this user made the launch. A recording from anyone else may hold any command."""
    return _receipt(folder).exists()


def _receipt(folder: Path) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "clipcheck" / "launches" / hashlib.sha256((folder / LAUNCH_FILE).read_bytes()).hexdigest()
