"""Counts a job's steps, and decides which of them are recorded."""

import math

from clipcheck import torch_private
from clipcheck.capture.heap import LOADER_ITERATOR, Heap
from clipcheck.core.recording_format import FIRST_STEPS, Settings

_MOST_SKIPPED = 50
"""Steps that a GradScaler skips do not count, up to this many."""


class Schedule:
    """Steps are numbered from 1, skipped ones too."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.number = 1
        """That of the current step."""
        self._skipped = 0
        self.short_window: int | None = None
        """The step at which the first epoch ends, if it is to have fewer microbatches than the others."""
        self._batches: dict[int, int] = {}

    def note_skip(self) -> None:
        """The current step makes no update."""
        self._skipped = min(self._skipped + 1, _MOST_SKIPPED)

    def counted(self, number: int) -> int:
        """Return the place of a step among those that count."""
        return number - self._skipped

    def is_wanted(self, number: int) -> bool:
        """Return whether a step is recorded: the first few, then ever fewer, unless the options ask for more."""
        settings, counted = self._settings, self.counted(number)
        if counted <= FIRST_STEPS or number.bit_count() == 1 or number == self.short_window or self.is_probe(number):
            return True
        return settings.steps is not None if settings.every is None else number % settings.every == 0

    def is_probe(self, number: int) -> bool:
        """Return whether a step is the probe, which follows those that were asked for."""
        return self._settings.probes and self.counted(number) > (self._settings.steps or 0)

    @property
    def is_last(self) -> bool:
        """Whether the job is to be stopped in the current step."""
        steps = self._settings.steps
        return steps is not None and self.counted(self.number) >= steps + self._settings.probes

    def read_loaders(self, heap: Heap) -> None:
        """Call this as the first two steps end. What a DataLoader gave between them shows where its epoch will."""
        for iterator in heap.named(LOADER_ITERATOR):
            given, length = torch_private.loader_position(iterator)
            window = given - self._batches.get(id(iterator), given)
            self._batches[id(iterator)] = given
            if length is not None and window > 1 and length % window:
                self.short_window = math.ceil(length / window)
