"""The folder of a recording. Each launch has a folder of its own inside it, so those of several nodes can be joined."""

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import shutil
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from clipcheck.core.endings import Ending
from clipcheck.core.errors import cannot_write, not_ours
from clipcheck.core.recording_format import ALIGNMENT_FILE, ENDING_FILE, LAUNCH_FILE, NAMES_FILE, Launch, to_json
from clipcheck.core.text_files import write_whole

WEIGHTS = "initial-weights"
"""The folder of the whole initial weights, which exists once another run has started from them."""
NUDGED = "nudged-run"
"""The recording of the same job from weights that were moved by one rounding, if `parity` made one."""
FOLLOWING = "reference-run"
"""The recording of the reference with this job's weights and batches, if `parity` made one."""
WITH_DROPOUT = "dropout-run"
"""The recording of the same job with its dropout left on, if `parity` made one."""
PROBED = "probe-run"
"""The recording of the same job with a loss so large that its clip must act, if `parity` made one."""
SUGGESTED_DECLARATIONS = "declare.toml"
_FURTHER_RUNS = (NUDGED, FOLLOWING, WITH_DROPOUT, PROBED)
_HEARTBEAT_SECONDS = 60


def launches(recording: Path) -> list[Path]:
    """Return the folders of a recording's launches."""
    return sorted(file.parent for file in recording.glob(f"launch-*/{LAUNCH_FILE}"))


def _has_key(file: Path, key: str) -> bool:
    try:
        with file.open("rb") as opened:
            return f'"{key}"'.encode() in opened.read(256)
    except OSError:
        return False


def check_replaceable(recording: Path) -> None:
    """Raise `InputError` if recording into a folder would replace or delete something that clipcheck did not write."""
    for launch in launches(recording):
        if not _has_key(launch / LAUNCH_FILE, "clipcheck"):
            raise not_ours(launch)
    for folder in (recording / name for name in _FURTHER_RUNS):
        if folder.is_file() or (any(folder.glob("*")) and not launches(folder)):
            raise not_ours(folder)
        if folder.is_dir():
            check_replaceable(folder)
    weights = recording / WEIGHTS
    names = [path.name for path in weights.glob("*")]
    are_ours = NAMES_FILE in names and all(re.fullmatch(r"\d+\.npy", name) for name in set(names) - {NAMES_FILE})
    if weights.is_file() or (names and not are_ours):
        raise not_ours(weights)
    if (recording / ALIGNMENT_FILE).exists() and not _has_key(recording / ALIGNMENT_FILE, "reference"):
        raise not_ours(recording / ALIGNMENT_FILE)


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
            check_replaceable(recording)
            recording.mkdir(parents=True, exist_ok=True)
            for earlier in launches(recording):
                if not is_running(earlier):
                    for outdated in (earlier, *(recording / name for name in (WEIGHTS, *_FURTHER_RUNS))):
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
        yield folder


def beat(folder: Path) -> None:
    """Show other nodes that this launch is running."""
    with contextlib.suppress(OSError):
        os.utime(folder / LAUNCH_FILE)


def contents(folder: Path) -> dict[str, int]:
    """Return how many lines each rank of a launch has written, and which further runs lie beside it."""
    counts: Counter[str] = Counter()
    for file in sorted(folder.glob("rank-*.jsonl")):
        with file.open("rb") as opened:
            counts["-".join(file.stem.split("-")[:2])] += sum(line.rstrip().endswith(b"}") for line in opened)
    for name in _FURTHER_RUNS:
        counts[name] = len(launches(folder.parent / name))
    counts[ALIGNMENT_FILE] = int((folder.parent / ALIGNMENT_FILE).is_file())
    return dict(+counts)


def end_launch(folder: Path, ending: Ending) -> None:
    """Write how a launch ended, and its contents, by which a later loss of any of them shows."""
    try:
        ending = dataclasses.replace(ending, contents=contents(folder))
    except OSError as error:
        raise cannot_write(folder, error) from error
    write_whole(folder / ENDING_FILE, [to_json(ending)])


def note_further_runs(recording: Path, ending: Ending) -> None:
    """Add to the contents of a recording that has one launch what `parity` has since put into it."""
    for folder in launches(recording)[:1]:
        end_launch(folder, ending)
