"""Opens a recording. A job that was killed may have left its last line or its last step unfinished."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from clipcheck.core.endings import Ending
from clipcheck.core.errors import InputError
from clipcheck.core.piece_tables import PieceCatalogue, PieceTable
from clipcheck.core.pieces import Piece
from clipcheck.core.recording_format import (
    ALIGNMENT_FILE,
    ENDING_FILE,
    FORMAT,
    LAUNCH_FILE,
    NOT_LOADED_FILE,
    UNRECORDED_FILE,
    Alignment,
    Block,
    Launch,
    Line,
    row_type,
)
from clipcheck.core.recordings import RankLog, Recording, damaged
from clipcheck.core.remarks import Noted, Why
from clipcheck.core.text_files import MIB, read_text
from clipcheck.recording import folders

_LINES = msgspec.json.Decoder(Line, strict=False)  # strict mode would refuse "nan" and "inf" as numbers
_UNREADABLE = (msgspec.DecodeError, RecursionError)
_MOST_RANKS = 1 << 20


def read_recording(folder: Path, name: str | None = None) -> Recording:
    """Open the recording in a folder, or raise `InputError`."""
    launch_folders = folders.launches(folder) if folder.is_dir() else []
    if not launch_folders:
        why = "holds no recording" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {why}. Give the folder that `clipcheck record --out` wrote.")
    launches = [_read_launch(launch / LAUNCH_FILE) for launch in launch_folders]
    endings = [_decode_if_whole(launch / ENDING_FILE, Ending) for launch in launch_folders]
    paths = [path for launch in launch_folders for path in sorted(launch.glob("rank-*.jsonl"))]
    catalogue = PieceCatalogue()
    processes = [rank for path in paths if (rank := _read_rank(path, catalogue))]
    ranks, stray_processes = _one_job(processes)
    alignment = _read_alignment(folder / ALIGNMENT_FILE)
    lost = [ALIGNMENT_FILE] if alignment is None and (folder / ALIGNMENT_FILE).exists() else []
    for launch, ending in zip(launch_folders, endings, strict=True):
        if ending is not None and ending.contents:
            held = folders.contents(launch)
            lost += [part for part, count in ending.contents.items() if held.get(part, 0) < count]
    return Recording(
        name=name or folder.resolve().name,
        folder=folder,
        launches=launches,
        endings=endings,
        ranks=ranks,
        notes=list(dict.fromkeys(note for rank in ranks for note in rank.notes)),
        not_loaded=_first_text(launch_folders, NOT_LOADED_FILE),
        alignment=alignment,
        stray_processes=stray_processes,
        unrecorded=_first_text(launch_folders, UNRECORDED_FILE),
        lost=lost,
    )


def _first_text(launches: list[Path], name: str) -> str:
    return next((read_text(launch / name) for launch in launches if (launch / name).exists()), "")


def _decode_if_whole(path: Path, kind: Any) -> Any:
    """The ranks' files can be judged without this one, so damage to it counts as its loss."""
    try:
        return _decode(path, kind)
    except InputError:
        return None


def _decode(path: Path, kind: Any) -> Any:
    try:
        return msgspec.json.decode(read_text(path), type=kind, strict=False)
    except _UNREADABLE as error:
        raise damaged(path, error) from error


def _read_alignment(path: Path) -> Alignment | None:
    """Return None if it is missing or damaged. One that holds sentences, and no kinds, is upgraded."""
    stored = _decode_if_whole(path, dict)
    if stored is None:
        return None
    stored.setdefault("obstacle", stored.get("gap"))
    for key in ("obstacle", "doubt_of_direction", "doubt_of_scale"):
        if isinstance(stored.get(key), list):
            stored[key] = {"why": Why.STORED_IN_WORDS, "quoted": " ".join(map(str, stored[key]))}
    if "note" in stored:
        stored["notes"] = [{"kind": Noted.STORED_IN_WORDS, "quoted": stored["note"]}]
    try:
        return msgspec.convert(stored, Alignment, strict=False)
    except msgspec.ValidationError:
        return None


def _read_launch(path: Path) -> Launch:
    version = _decode(path, dict).get("format")
    if isinstance(version, int) and version > FORMAT:
        raise InputError(f"{path} has format {version}, and this clipcheck reads up to {FORMAT}. Upgrade clipcheck.")
    return _decode(path, Launch)


def _lines(path: Path) -> Iterator[Line]:
    """A line that was cut short is followed by nothing, or by the one that says why."""
    broken = ""
    for number, text in enumerate(read_text(path, 4096 * MIB).split("\n"), 1):
        if not text.strip():
            continue
        try:
            line = _LINES.decode(text)
        except _UNREADABLE as error:
            if broken:
                raise damaged(path, broken) from error
            broken = f"line {number}: {error}"
            continue
        if broken and not line.error:
            raise damaged(path, broken)
        yield line


def _read_rank(path: Path, catalogue: PieceCatalogue) -> RankLog | None:
    lines = list(_lines(path))
    if not lines:
        return None
    first = lines[0]
    if first.process is None or not 0 <= first.process.rank < first.process.world_size:
        raise damaged(path, "its first line does not say which rank wrote it")
    if first.process.world_size > _MOST_RANKS:
        raise damaged(path, f"its world size is {first.process.world_size:,}, and the limit is {_MOST_RANKS:,}")
    rank = RankLog(path, first.process, _table_of_pieces(path, lines, catalogue))
    for line in lines:
        rank.axes = line.axes or rank.axes
        rank.kept += line.kept
        rank.error = rank.error or line.error
        if line.note:
            rank.notes.append(line.note)
        if line.update is not None:
            rank.updates.setdefault(line.update.step, []).append(line.update)
        if line.backward is not None:
            rank.backward_passes.setdefault(line.backward.step, []).append(line.backward)
        for contributor in line.contributors:
            rank.contributors.setdefault(contributor.step, {})[contributor.number] = contributor
        if line.final is not None:
            rank.final_weights.append(line.final)
        if line.skipped:
            rank.skipped.append(line.skipped)
        if line.replayed:
            rank.replayed.append(line.replayed)
        rank.short_window = line.short_window or rank.short_window
        if line.late_clip is not None:
            rank.late_clips[line.late_clip.step] = line.late_clip
        if line.logged is not None:
            rank.logged.setdefault(line.logged.step, []).append(line.logged.value)
    _check_references(rank)
    return rank


def _table_of_pieces(path: Path, lines: Sequence[Line], catalogue: PieceCatalogue) -> PieceTable:
    known_kinds, known_regions = len(catalogue.kinds), len(catalogue.regions)
    table = catalogue.table([piece for line in lines for piece in line.pieces])
    for piece in catalogue.kinds[known_kinds:] + catalogue.regions[known_regions:]:
        if not _is_possible(piece):
            raise damaged(path, f"it has a piece of {piece.name!r} that no recorder writes")
    return table


def _check_references(rank: RankLog) -> None:
    updates = rank.all_updates
    numbers = {kept.piece for kept in rank.kept}
    for update in updates:
        numbers.update(update.stalled, *(given.pieces for given in update.clips))
        numbers.update(*(group.pieces for group in update.groups))
    if numbers and not 0 <= min(numbers) <= max(numbers) < len(rank.pieces):
        raise damaged(rank.path, "it names a piece that does not exist")
    blocks = [final.weights for final in rank.final_weights]
    for update in updates:
        blocks += filter(None, (update.weights, update.before, update.consumed, update.updated))
    for backward in itertools.chain.from_iterable(rank.backward_passes.values()):
        if min(backward.offset, backward.count, backward.index) < 0:
            raise damaged(rank.path, "it has a backward pass that no recorder writes")
    for block in blocks:
        has_rows = min(block.offset, block.count) >= 0 and all(0 <= row < block.count for row, _ in block.terms)
        if block.norms[:1] != (2.0,) or not all(p > 0 for p in block.norms) or not has_rows:
            raise damaged(rank.path, "it has a block that no recorder writes")
    if blocks:
        rank.rows(max(blocks, key=_end_of))
    if not all(0 <= index < size <= rank.process.world_size for index, size in rank.axes.values()):
        raise damaged(rank.path, "it has an axis that does not fit its world size")


def _end_of(block: Block) -> int:
    return block.offset + block.count * row_type(len(block.norms), block.is_wide).itemsize if block.count else 0


def _is_possible(piece: Piece) -> bool:
    if len(piece.runs) != len(piece.shape) or len(piece.axes) != len(piece.places) or min(piece.shape, default=0) < 0:
        return False
    if not 0 <= (piece.team or 0) < _MOST_RANKS:
        return False
    return 0 <= piece.span[0] <= piece.span[1] <= math.prod(piece.shape) < 2**53


def _one_job(processes: list[RankLog]) -> tuple[list[RankLog], int]:
    """A command may train more than once, as after a restart. Keep the largest job, and each rank's first process."""
    processes = [process for process in processes if process.updates or process.error] or processes
    size = max((process.process.world_size for process in processes), default=0)
    ranks: dict[int, RankLog] = {}
    for process in sorted(processes, key=lambda process: process.process.started):
        if process.process.world_size == size:
            ranks.setdefault(process.process.rank, process)
    return [ranks[rank] for rank in sorted(ranks)], len(processes) - len(ranks)
