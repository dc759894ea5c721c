"""Gets the whole initial weights of a recorded job, for another run to start from."""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np

from clipcheck.core.errors import InputError, cannot_write
from clipcheck.core.pieces import Piece
from clipcheck.core.recording_format import NAMES_FILE, Kept
from clipcheck.core.recordings import RankLog, Recording
from clipcheck.recording import folders
from clipcheck.recording.reading import read_recording


def initial_weights(folder: Path) -> Path:
    """Return the folder of a recording's whole weights, which is made from what its ranks have kept."""
    target = (folder / folders.WEIGHTS).absolute()
    folders.check_replaceable(folder)
    if (target / NAMES_FILE).exists():
        return target
    recording = read_recording(folder)
    if recording.missing_ranks or not recording.steps:
        raise InputError(f"--start-from {folder}: it does not hold a step of every rank. Record that job again.")
    if not all(rank.kept for rank in recording.ranks):
        raise InputError(f"--start-from {folder}: it holds no weights. Record that job again with --keep-weights.")
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _join(recording, Path(scratch, "weights"))
            Path(scratch, "weights").replace(target)
    except OSError as error:
        raise cannot_write(target, error) from error
    return target


def _values(rank: RankLog, kept: Kept) -> np.ndarray:
    return rank.values(kept.offset, rank.pieces[kept.piece].size, "<f8" if kept.is_wide else "<f4")


def _join(recording: Recording, folder: Path) -> None:
    """Write each parameter whole. One is left out if ranks hold different values for the same elements of it."""
    by_name: dict[str, list[tuple[Piece, np.ndarray]]] = {}
    for rank in recording.ranks:
        for kept in rank.kept:
            by_name.setdefault(rank.pieces[kept.piece].name, []).append((rank.pieces[kept.piece], _values(rank, kept)))
    folder.mkdir()
    files: dict[str, str] = {}
    for number, pieces in enumerate(by_name.values()):
        digests = {
            (piece.dtype, piece.runs, piece.span, hashlib.sha256(values.data).digest()) for piece, values in pieces
        }
        if len({piece.shape for piece, _ in pieces}) > 1 or len({digest[:3] for digest in digests}) < len(digests):
            continue
        first, dtype = pieces[0][0], np.result_type(*(values.dtype for _, values in pieces))
        whole = np.lib.format.open_memmap(folder / f"{number}.npy", "w+", dtype, first.shape)
        for piece, values in sorted(pieces, key=lambda pair: pair[0].dtype not in ("bf16", "fp16")):  # masters last
            piece.fill(whole, values)
        files |= dict.fromkeys((first.name, *first.aliases), f"{number}.npy")
    (folder / NAMES_FILE).write_text(json.dumps(files), encoding="utf-8")
