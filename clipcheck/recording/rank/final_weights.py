"""Summarises the weights that training ends with, so that replicas which part after the last recorded step show."""

import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed.tensor import DTensor

from clipcheck import torch_private
from clipcheck.capture.holders import Holder
from clipcheck.capture.summarising import Summarisers
from clipcheck.core.recording_format import FinalWeights, Line
from clipcheck.recording.rank import snapshots
from clipcheck.recording.rank.writing import RankWriter


class FinalWeightsWatcher:
    """Waits for an optimizer to be freed, or the process to end. It keeps no weight alive longer than that does."""

    def __init__(self, optimizer: Any, holders: Sequence[Holder], writer: RankWriter, guarded: Callable) -> None:
        self._writer, self._process = writer, os.getpid()
        self._pieces = {holder: [piece for piece, _ in holder.weights()] for holder in holders}
        """They are placed now, since the process group may be gone by the end."""
        self._step, self._versions = 0, self._some_versions()
        self._written_step = 0
        self.finalizer = weakref.finalize(optimizer, guarded, self._write)

    def _some_versions(self) -> list[int]:
        holders = self._pieces.keys()
        return [torch_private.version(holder.tensor) for holder in (next(iter(holders)), next(reversed(holders)))]

    def note_update(self, step: int) -> None:
        """Call this after each update that is not recorded."""
        self._step, self._versions = step, self._some_versions()

    def _write(self) -> None:
        """A job that has since loaded other weights may have done so on one rank. One that failed may hang a GPU."""
        has_failed = hasattr(sys, "last_value") or not isinstance(sys.exception(), SystemExit | None)
        is_new = self._step > self._written_step and self._process == os.getpid()
        if is_new and not has_failed and self._versions == self._some_versions():
            self.write(self._step)
        self._pieces = {}

    def write(self, step: int) -> None:
        """Write the weights as they are now, after that step."""
        self._written_step = step
        summarisers, summaries = Summarisers(), []
        with snapshots.reading():
            for holder, pieces in self._pieces.items():
                stored = torch_private.local(holder.tensor if holder.stored is None else holder.stored).detach()
                if not stored.untyped_storage().nbytes():
                    continue
                is_dtensor = isinstance(holder.tensor, DTensor)
                for piece, values in [(pieces[0], stored)] if is_dtensor else holder.weights():
                    if piece in pieces:
                        summaries.append(summarisers[values.device].summarise(piece, values, snapshots.L2))
        self._writer.write(Line(final=FinalWeights(step, snapshots.write_block(self._writer, summaries))))
