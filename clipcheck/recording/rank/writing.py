"""Writes one rank's two files. Each line is flushed after the data that it points to, so a kill loses only the last."""

import contextlib
import os
import platform
import socket
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from clipcheck.core.pieces import Piece
from clipcheck.core.recording_format import Line, Process, to_json
from clipcheck.core.secrets import masked
from clipcheck.runners.introspection import backend_name


class RankWriter:
    """Appends to the files of this process, which are made when there is first something to write."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stem: Path | None = None
        self._numbers: dict[Piece, int] = {}
        self._unwritten: list[Piece] = []

    def _path(self, suffix: str) -> Path:
        if self._stem is None:
            rank, size, backend = 0, 1, ""
            if dist.is_available() and dist.is_initialized():
                rank, size, backend = dist.get_rank(), dist.get_world_size(), backend_name()
            self._stem = self.folder / f"rank-{rank}-{socket.gethostname()}-{os.getpid()}"
            versions = {"torch": str(torch.__version__), "python": platform.python_version()}
            self._append(".jsonl", [to_json(Line(Process(rank, size, time.time(), versions, backend))).encode()])
        return Path(f"{self._stem}{suffix}")

    def _append(self, suffix: str, parts: Iterable[bytes]) -> int:
        with self._path(suffix).open("ab") as file:
            offset = file.tell()
            file.writelines(parts)
        return offset

    def number(self, piece: Piece) -> int:
        """Return the number by which the file refers to a piece."""
        if piece not in self._numbers:
            self._numbers[piece] = len(self._numbers)
            self._unwritten.append(piece)
        return self._numbers[piece]

    def store(self, arrays: Iterable[np.ndarray]) -> int:
        """Append arrays to the binary file, and return the offset of the first."""
        return self._append(".bin", (array.tobytes() for array in arrays))

    def write(self, line: Line) -> None:
        """Append a line, after the pieces that have been numbered since the last."""
        lines = [Line(pieces=self._unwritten), line] if self._unwritten else [line]
        self._append(".jsonl", (to_json(entry).encode() for entry in lines))
        self._unwritten = []

    def mark(self, state: str) -> None:
        """Leave an empty file, by which `record` sees how far this rank is."""
        self._path(f".{state}").touch()

    def give_up(self, reason: str) -> None:
        """Say why nothing more is recorded, if that can still be written."""
        self._unwritten = []
        with contextlib.suppress(OSError):
            self._append(".jsonl", [b"\n", to_json(Line(error=masked(reason))).encode()])
