"""Gets the whole initial weights of a recorded job, for another run to start from."""

import dataclasses
import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from clipcheck.core.errors import InputError, cannot_write
from clipcheck.recording import folders, regions
from clipcheck.recording.judging.model import Model
from clipcheck.recording.launching import launch
from clipcheck.recording.reading import Rank, Recording, read_recording
from clipcheck.recording.records import NAMES_FILE, Kept, Piece

_KEEP = "Record it again with --keep-weights."


def initial_weights(folder: Path, timeout: float | None) -> Path:
    """Return the folder of a recording's whole weights. If it kept none, its command is run again for one step."""
    target = (folder / folders.WEIGHTS).absolute()
    if (target / NAMES_FILE).exists():
        return target
    recording = read_recording(folder)
    if recording.missing_ranks or not recording.steps:
        raise InputError(f"--start-from {folder}: it does not hold a step of every rank. Record that job again.")
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            if not all(rank.kept for rank in recording.ranks):
                recording = _run_again(recording, Path(scratch, "run"), timeout)
            _join(recording, Path(scratch, "weights"))
            shutil.move(Path(scratch, "weights"), target)
    except OSError as error:
        raise cannot_write(target, error) from error
    return target


def _run_again(recording: Recording, folder: Path, timeout: float | None) -> Recording:
    where, launches = f"--start-from {recording.folder}", folders.launches(recording.folder)
    first = recording.launches[0]
    if len(launches) > 1 or not folders.was_run_by_this_user(launches[0]) or not Path(first.directory).is_dir():
        raise InputError(f"{where}: it holds no weights, and was not made by one command of yours here. {_KEEP}")
    print(f"{recording.name} kept no weights, so its command is run again for one step.", file=sys.stderr)
    settings = dataclasses.replace(first.settings, steps=1, every=None, keep_weights=True, trial="")
    launched = launch(folder, first.command, settings, timeout, directory=first.directory)
    again = read_recording(folder)
    if not launched.ending.is_orderly or not again.steps:
        raise InputError(f"{where}: its command no longer makes a step. {_KEEP}\n{launched.tail}".rstrip())
    if not _checksums(again) <= _checksums(recording):
        raise InputError(f"{where}: its command draws other weights each time, so the first ones are gone. {_KEEP}")
    return again


def _checksums(recording: Recording) -> set[int]:
    return {each.first.weight_bits for each in Model(recording).copies}


def _values(rank: Rank, kept: Kept) -> np.ndarray:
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
        if len({piece.shape for piece, _ in pieces}) > 1 or len({each[:3] for each in digests}) < len(digests):
            continue
        first, dtype = pieces[0][0], np.result_type(*(values.dtype for _, values in pieces))
        whole = np.lib.format.open_memmap(folder / f"{number}.npy", "w+", dtype, first.shape)
        for piece, values in sorted(pieces, key=lambda each: each[0].dtype not in ("bf16", "fp16")):  # masters last
            regions.fill(whole, piece, values)
        files |= dict.fromkeys((first.name, *first.aliases), f"{number}.npy")
    (folder / NAMES_FILE).write_text(json.dumps(files), encoding="utf-8")
