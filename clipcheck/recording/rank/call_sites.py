"""Finds the file and line from which a job calls torch."""

import re
import sys
from pathlib import Path
from types import FrameType

_NOT_THE_JOB = sys.stdlib_module_names | {"torch", "clipcheck"}
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")


def _is_installed(frame: FrameType) -> bool:
    return bool(_INSTALLED.match(frame.f_code.co_filename))


def _place(frame: FrameType) -> str:
    path = Path(_INSTALLED.sub("", frame.f_code.co_filename))
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return f"{shown}:{frame.f_lineno}"


def call_site() -> str:
    """Return the innermost line outside torch. If that is an installed package's, the user's own line follows it."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_JOB:
            frames.append(frame)
        frame = frame.f_back
    if not frames:
        return ""
    own = next((frame for frame in frames if not _is_installed(frame)), frames[0])
    return _place(own) if own is frames[0] else f"{_place(frames[0])}, called from {_place(own)}"
