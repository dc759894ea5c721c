"""Opens a recording. A job that was killed may have left its last line or its last step unfinished."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from clipcheck.core.errors import InputError
from clipcheck.core.pieces import Piece
from clipcheck.core.secrets import masked_words
from clipcheck.core.simulated import is_simulated
from clipcheck.core.text_files import MIB, read_text
from clipcheck.recording import folders
from clipcheck.recording.records import (
    ALIGNMENT_FILE,
    ENDING_FILE,
    FORMAT,
    LAUNCH_FILE,
    NOT_LOADED_FILE,
    UNRECORDED_FILE,
    Alignment,
    Block,
    Ending,
    Kept,
    Launch,
    Line,
    Process,
    Update,
    row_type,
)

_LINES = msgspec.json.Decoder(Line, strict=False)  # strict mode would refuse "nan" and "inf" as numbers
_UNREADABLE = (msgspec.DecodeError, RecursionError)
_MOST_RANKS = 1 << 20


def _damaged(path: Path, how: object) -> InputError:
    return InputError(f"{path} is damaged: {how}. Copy the recording again, whole, or record the job again.")


@dataclass(eq=False)
class Rank:
    """What one process wrote."""

    path: Path
    process: Process
    axes: dict[str, tuple[int, int]] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    updates: dict[int, list[Update]] = field(default_factory=dict)
    """By step."""
    logged: dict[int, list[float]] = field(default_factory=dict)
    late_clips: dict[int, float] = field(default_factory=dict)
    """The max_norm of a clip that came after the update, by step."""
    notes: list[str] = field(default_factory=list)
    error: str = ""

    def values(self, offset: int, count: int, dtype: Any) -> np.ndarray:
        """Return an array in the binary file. It is read only as it is used."""
        path = self.path.with_suffix(".bin")
        if not count:
            return np.zeros(0, dtype)
        try:
            return np.asarray(np.memmap(path, dtype, "r", offset, (count,)))
        except OSError as error:
            raise _damaged(path, error.strerror) from error
        except (ValueError, OverflowError) as error:
            raise _damaged(path, "it is too short") from error

    def rows(self, block: Block) -> np.ndarray:
        """Return the rows of a block."""
        rows = self.values(block.offset, block.count, row_type(len(block.norms), block.is_wide))
        if rows["piece"].max(initial=0) >= max(len(self.pieces), 1):
            raise _damaged(self.path.with_suffix(".bin"), "it names a piece that does not exist")
        return rows


@dataclass(eq=False)
class Recording:
    """One job, as far as it was recorded."""

    name: str
    folder: Path
    launches: list[Launch]
    endings: list[Ending | None]
    ranks: list[Rank]
    """In the order of their ranks. Some may be missing."""
    notes: list[str]
    not_loaded: str
    """Why some process could not load the recorder."""
    alignment: Alignment | None
    stray_processes: int
    """How many more processes trained than the job has ranks."""
    unrecorded: str
    """Why it was stopped before its steps."""
    lost: list[str]
    """What it held when it was made, and now lacks in whole or in part."""

    @property
    def command(self) -> tuple[str, ...]:
        """The words that started it, without their secrets. They are never run."""
        return masked_words(self.launches[0].command)

    @property
    def world_size(self) -> int:
        """How many ranks the job had."""
        return self.ranks[0].process.world_size if self.ranks else 0

    @property
    def missing_ranks(self) -> list[int]:
        """The ranks that left no step."""
        return sorted(set(range(self.world_size)) - {rank.process.rank for rank in self.ranks if rank.updates})

    @property
    def devices(self) -> list[str]:
        """The types of device on which its first rank trained. That of simulated GPUs is "sim"."""
        types = [update.device for rank in self.ranks[:1] for own in rank.updates.values() for update in own]
        return list(dict.fromkeys("sim" if is_simulated(name) else name for name in types if name))

    @property
    def is_simulated(self) -> bool:
        """Whether the job was given simulated GPUs. It may have kept its weights on the CPU all the same."""
        return self.launches[0].settings.device == "sim" or "sim" in self.devices

    @property
    def is_orderly(self) -> bool:
        """Whether the job ran to its end on every node, or to the step at which it was to be stopped."""
        return all(ending is not None and ending.is_orderly for ending in self.endings)

    @property
    def steps(self) -> list[int]:
        """The steps that every rank finished."""
        if not self.ranks or self.missing_ranks:
            return []
        steps = sorted(set.intersection(*(set(rank.updates) for rank in self.ranks)))
        if len(steps) > 1 and not self.is_orderly:  # the job may have ended between two optimizers
            before, last = steps[-2:]
            if any(len(rank.updates[last]) < len(rank.updates[before]) for rank in self.ranks):
                return steps[:-1]
        return steps


def read_recording(folder: Path, name: str | None = None) -> Recording:
    """Open the recording in a folder, or raise `InputError`."""
    own = folders.launches(folder) if folder.is_dir() else []
    if not own:
        why = "holds no recording" if folder.is_dir() else "is not a folder"
        raise InputError(f"{folder} {why}. Give the folder that `clipcheck record --out` wrote.")
    launches = [_read_launch(each / LAUNCH_FILE) for each in own]
    endings = [_decode_if_whole(each / ENDING_FILE, Ending) for each in own]
    processes = [rank for each in own for path in sorted(each.glob("rank-*.jsonl")) if (rank := _read_rank(path))]
    ranks, stray_processes = _one_job(processes)
    alignment = _decode_if_whole(folder / ALIGNMENT_FILE, Alignment)
    lost = [ALIGNMENT_FILE] if alignment is None and (folder / ALIGNMENT_FILE).exists() else []
    for launch, ending in zip(own, endings, strict=True):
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
        not_loaded=_first_text(own, NOT_LOADED_FILE),
        alignment=alignment,
        stray_processes=stray_processes,
        unrecorded=_first_text(own, UNRECORDED_FILE),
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
        raise _damaged(path, error) from error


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
                raise _damaged(path, broken) from error
            broken = f"line {number}: {error}"
            continue
        if broken and not line.error:
            raise _damaged(path, broken)
        yield line


def _read_rank(path: Path) -> Rank | None:
    lines = _lines(path)
    first = next(lines, None)
    if first is None:
        return None
    if first.process is None or not 0 <= first.process.rank < first.process.world_size:
        raise _damaged(path, "its first line does not say which rank wrote it")
    if first.process.world_size > _MOST_RANKS:
        raise _damaged(path, f"its world size is {first.process.world_size:,}, and the limit is {_MOST_RANKS:,}")
    rank = Rank(path, first.process)
    for line in itertools.chain([first], lines):
        rank.axes = line.axes or rank.axes
        rank.pieces += line.pieces
        rank.kept += line.kept
        rank.error = rank.error or line.error
        if line.note:
            rank.notes.append(line.note)
        if line.update is not None:
            rank.updates.setdefault(line.update.step, []).append(line.update)
        if line.late_clip is not None:
            rank.late_clips[line.late_clip.step] = line.late_clip.max_norm
        if line.logged is not None:
            rank.logged.setdefault(line.logged.step, []).append(line.logged.value)
    _check_references(rank)
    return rank


def _check_references(rank: Rank) -> None:
    updates = [update for own in rank.updates.values() for update in own]
    numbers = {number for update in updates for call in update.clips for number in call.pieces}
    numbers.update(number for update in updates for number in update.stalled)
    if not numbers.union(kept.piece for kept in rank.kept) <= set(range(len(rank.pieces))):
        raise _damaged(rank.path, "it names a piece that does not exist")
    blocks = [block for each in updates for block in (each.weights, each.before, each.consumed) if block]
    for block in blocks:
        has_rows = min(block.offset, block.count) >= 0 and all(0 <= row < block.count for row, _ in block.terms)
        if block.norms[:1] != (2.0,) or not all(p > 0 for p in block.norms) or not has_rows:
            raise _damaged(rank.path, "it has a block that no recorder writes")
    if blocks:
        rank.rows(max(blocks, key=lambda block: (block.count > 0, block.offset)))
    if not all(0 <= index < size <= rank.process.world_size for index, size in rank.axes.values()):
        raise _damaged(rank.path, "it has an axis that does not fit its world size")
    for piece in rank.pieces:
        if not _is_possible(piece):
            raise _damaged(rank.path, f"it has a piece of {piece.name!r} that no recorder writes")


def _is_possible(piece: Piece) -> bool:
    if len(piece.runs) != len(piece.shape) or len(piece.axes) != len(piece.places) or min(piece.shape, default=0) < 0:
        return False
    return 0 <= piece.span[0] <= piece.span[1] <= math.prod(piece.shape) < 2**53


def _one_job(processes: list[Rank]) -> tuple[list[Rank], int]:
    """A command may train more than once, as after a restart. Keep the largest job, and each rank's first process."""
    processes = [each for each in processes if each.updates or each.error] or processes
    size = max((each.process.world_size for each in processes), default=0)
    ranks: dict[int, Rank] = {}
    for each in sorted(processes, key=lambda each: each.process.started):
        if each.process.world_size == size:
            ranks.setdefault(each.process.rank, each)
    return [ranks[rank] for rank in sorted(ranks)], len(processes) - len(ranks)
