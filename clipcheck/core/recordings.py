"""A recording once it has been opened: what each rank wrote, and what is known of the whole job."""

import functools
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from clipcheck.core.endings import Ending
from clipcheck.core.errors import InputError
from clipcheck.core.piece_tables import PieceTable
from clipcheck.core.recording_format import (
    CONTRIBUTION_ROW,
    Alignment,
    BackwardPass,
    Block,
    Contributor,
    FinalWeights,
    Kept,
    LateClip,
    Launch,
    Process,
    Settings,
    Update,
    row_type,
)
from clipcheck.core.scripts import Script
from clipcheck.core.secrets import masked_words
from clipcheck.core.simulated import is_simulated


def damaged(path: Path, how: object) -> InputError:
    """Return the error for a file of a recording that cannot be read."""
    return InputError(f"{path} is damaged: {how}. Copy the recording again, whole, or record the job again.")


@dataclass(eq=False)
class RankLog:
    """What one process wrote."""

    path: Path
    process: Process
    pieces: PieceTable
    axes: dict[str, tuple[int, int]] = field(default_factory=dict)
    kept: list[Kept] = field(default_factory=list)
    updates: dict[int, list[Update]] = field(default_factory=dict)
    """By step."""
    backward_passes: dict[int, list[BackwardPass]] = field(default_factory=dict)
    contributors: dict[int, dict[int, Contributor]] = field(default_factory=dict)
    """By step, and then by their number."""
    final_weights: list[FinalWeights] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)
    replayed: list[int] = field(default_factory=list)
    short_window: int = 0
    logged: dict[int, list[float]] = field(default_factory=dict)
    late_clips: dict[int, LateClip] = field(default_factory=dict)
    """A clip that came after the update, by step."""
    notes: list[str] = field(default_factory=list)
    error: str = ""

    @property
    def all_updates(self) -> list[Update]:
        """The updates of every step, in order."""
        return [update for step in sorted(self.updates) for update in self.updates[step]]

    @functools.cached_property
    def binary(self) -> Path:
        """The file of its summaries and values."""
        return self.path.with_suffix(".bin")

    def values(self, offset: int, count: int, dtype: Any) -> np.ndarray:
        """Return an array in the binary file. It is read only as it is used."""
        path = self.binary
        if not count:
            return np.zeros(0, dtype)
        try:
            return np.asarray(np.memmap(path, dtype, "r", offset, (count,)))
        except OSError as error:
            raise damaged(path, error.strerror) from error
        except (ValueError, OverflowError) as error:
            raise damaged(path, "it is too short") from error

    def rows(self, block: Block) -> np.ndarray:
        """Return the rows of a block."""
        rows = self.some_rows(block, 0, block.count)
        if rows["piece"].max(initial=0) >= max(len(self.pieces), 1):
            raise damaged(self.binary, "it names a piece that does not exist")
        return rows

    def some_rows(self, block: Block, start: int, stop: int) -> np.ndarray:
        """Return consecutive rows of a block."""
        kind, path = row_type(len(block.norms), block.is_wide), self.binary
        if start == stop:
            return np.zeros(0, kind)
        try:
            with path.open("rb", buffering=0) as file:
                if block.offset + block.count * kind.itemsize > file.seek(0, os.SEEK_END):
                    raise damaged(path, "it is too short")
                file.seek(block.offset + start * kind.itemsize)
                return np.frombuffer(file.read((stop - start) * kind.itemsize), kind)
        except OSError as error:
            raise damaged(path, error.strerror) from error

    def contributions(self, backward: BackwardPass) -> np.ndarray:
        """Return the rows of a backward pass."""
        return self.values(backward.offset, backward.count, CONTRIBUTION_ROW)


@dataclass(eq=False)
class Recording:
    """One job, as far as it was recorded."""

    name: str
    folder: Path
    launches: list[Launch]
    endings: list[Ending | None]
    ranks: list[RankLog]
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
    def settings(self) -> Settings:
        """What it was asked to record."""
        return self.launches[0].settings

    @property
    def unseen_short_window(self) -> int | None:
        """The step that ends its first epoch with fewer microbatches, unless that was recorded."""
        step = max((rank.short_window for rank in self.ranks), default=0)
        return step if step and step not in self.steps else None

    @property
    def replayed_steps(self) -> tuple[int, ...]:
        """The steps that were wanted, and whose backward passes or update a CUDA graph hid."""
        steps = {number for rank in self.ranks for number in rank.replayed}
        steps.update(update.step for rank in self.ranks for update in rank.all_updates if update.passes.replays)
        return tuple(sorted(steps))

    @property
    def script(self) -> Script:
        """Its wrappers, and where it makes its calls. The first rank and step that show each count."""
        wrappers: set[str] = set()
        sites: dict[str, str] = {}
        for rank in self.ranks:
            for update in rank.all_updates:
                wrappers.update(update.wrappers)
                sites = update.sites | sites
        return Script(frozenset(wrappers), sites)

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
        types = [update.device for rank in self.ranks[:1] for update in rank.all_updates]
        return list(dict.fromkeys("sim" if is_simulated(name) else name for name in types if name))

    @property
    def is_simulated(self) -> bool:
        """Whether the job was given simulated GPUs. It may have kept its weights on the CPU all the same."""
        return self.settings.device == "sim" or "sim" in self.devices

    @property
    def is_orderly(self) -> bool:
        """Whether the job ran to its end on every node, or to the step at which it was to be stopped."""
        return all(ending is not None and ending.is_orderly for ending in self.endings)

    @property
    def disorderly_ending(self) -> Ending | None:
        """The ending of the first node on which it did not end in order. That may have none."""
        return next(ending for ending in self.endings if ending is None or not ending.is_orderly)

    @property
    def steps(self) -> list[int]:
        """The steps that every rank finished, without the probe."""
        return [number for number in self._finished_steps() if not self.ranks[0].updates[number][0].is_probe]

    @property
    def probe_step(self) -> int | None:
        """The step in which the gradients were scaled so that any clip must act, if every rank made its update."""
        for number in self._finished_steps():
            updates = [rank.updates[number][-1] for rank in self.ranks]
            if all(update.is_probe and not (update.is_skipped or update.passes.replays) for update in updates):
                return number
        return None

    def _finished_steps(self) -> list[int]:
        if not self.ranks or self.missing_ranks:
            return []
        steps = sorted(set.intersection(*(set(rank.updates) for rank in self.ranks)))
        if len(steps) > 1 and not self.is_orderly:  # the job may have ended between two optimizers
            before, last = steps[-2:]
            if any(len(rank.updates[last]) < len(rank.updates[before]) for rank in self.ranks):
                return steps[:-1]
        return steps
