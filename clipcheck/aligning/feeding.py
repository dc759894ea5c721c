"""Plans which of a job's samples each microbatch of the reference gets."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from clipcheck.aligning.control import DOUBLED_STEP, PADDED_STEP
from clipcheck.aligning.records import CALL, MODEL, Array, Feed, store_array
from clipcheck.aligning.regrouping import Leaves, Samples
from clipcheck.aligning.streams import LOADER, BatchStream, CannotFeed, SeenMicrobatch, find_streams
from clipcheck.aligning.trials import TrialRun


def streams_of(run: TrialRun, source: str) -> list[BatchStream]:
    """Return the streams of a run's recorded steps."""
    return find_streams(run.logs, source, run.recording.steps)


def batch_keys(run: TrialRun) -> list[int]:
    """Return a number for each rank, which is equal between ranks that share their batches."""
    keys = list(range(len(run.logs)))
    for source in (LOADER, MODEL):
        with contextlib.suppress(CannotFeed):
            for stream in streams_of(run, source):
                shared = {keys[rank] for rank in stream.ranks}
                keys = [min(shared) if key in shared else key for key in keys]
    return keys


def _read(leaves: Leaves) -> Leaves:
    return {key: leaf.read() if isinstance(leaf, Array) else leaf for key, leaf in leaves.items()}


def _reference_keys(job: Leaves, reference: Leaves) -> dict[str, str]:
    """Return the reference's key for each of the job's. Those that only one has are paired in order, by their dtype."""
    keys = {key: key for key in job if key in reference}
    unpaired = [key for key, leaf in reference.items() if key not in keys and isinstance(leaf, Array)]
    for key, leaf in job.items():
        if key not in keys and isinstance(leaf, Array):
            alike = [other for other in unpaired if reference[other].dtype == leaf.dtype]
            if alike:
                keys[key] = alike[0]
                unpaired.remove(alike[0])
    return keys


class Feeder:
    """Making one finds both runs' microbatches, or raises `CannotFeed`.

    Args:
        job: The job's streams.
        reference: The reference's, from the same kind of source.
        source: That kind.
        cp_indices: Each of the job's ranks' index along its `cp` axis, or 0 if it names none.
    """

    def __init__(
        self, job: Sequence[BatchStream], reference: Sequence[BatchStream], source: str, cp_indices: Sequence[int]
    ) -> None:
        self.source, self._reference = source, reference
        self.steps = sorted(set.intersection(*(set(stream.steps) for stream in job)))
        if not self.steps or not all(stream.steps for stream in reference):
            raise CannotFeed("no step has a batch on every rank")
        first = self._reference_microbatches(self.steps[0])[0]
        keys = _reference_keys(job[0].steps[self.steps[0]][0].leaves, first.leaves)
        self._streams: list[dict[int, list[Leaves]]] = []
        for stream in job:
            self._streams.append({step: [_renamed(batch, keys) for batch in stream.steps[step]] for step in self.steps})
        self._replaced = [_read(batch.leaves) for step in self.steps for batch in self._reference_microbatches(step)]
        """The batches that the reference had by itself."""
        self._samples = Samples(self._all_batches(), self._replaced)
        self.has_guessed_order = False
        """Whether ranks hold parts of each sequence, and nothing says in which order."""
        self._join_sequences([cp_indices[stream.ranks[0]] for stream in job])
        self.has_one_stream = len(job) == 1
        self.may_mislead = False
        """Whether a count or a weight that the reference takes from its own batch would not fit the one it is fed."""
        self.growth: dict[int, float] = {}
        """By step, how many times as many samples the reference is fed as it would have had."""
        self._dealt = {step: self._deal(step, step) for step in self.steps}
        for step, batches in self._dealt.items():
            self._compare_with_reference(step, batches)

    def _reference_microbatches(self, step: int) -> list[SeenMicrobatch]:
        return [microbatch for stream in self._reference for microbatch in stream.microbatches(step)]

    def _all_batches(self) -> list[Leaves]:
        return [batch for stream in self._streams for batches in stream.values() for batch in batches]

    def _join_sequences(self, cp_indices: list[int]) -> None:
        """Ranks split the sequence if all of the reference's batches are the same multiple of the job's in length."""
        main = self._samples.main
        reference_lengths = {batch[main].shape[1:2] for batch in self._replaced}
        job_lengths = {batch[main].shape[1:2] for batch in self._all_batches()}
        if any(len(lengths) > 1 or lengths == {()} for lengths in (reference_lengths, job_lengths)):
            return
        count, rest = divmod(reference_lengths.pop()[0], job_lengths.pop()[0])
        if count < 2 or rest or len(self._streams) % count:
            return
        if len(set(cp_indices)) != count:
            cp_indices = [number % count for number in range(len(self._streams))]
        by_index: list[list[dict[int, list[Leaves]]]] = [[] for _ in range(count)]
        for index, stream in zip(cp_indices, self._streams, strict=True):
            by_index[index].append(stream)
        self._streams = []
        for peers in zip(*by_index, strict=True):
            joined: dict[int, list[Leaves]] = {step: [] for step in self.steps}
            for step in self.steps:
                for parts in zip(*(peer[step] for peer in peers), strict=True):
                    whole, is_sure = self._samples.join_sequences(parts)
                    joined[step].append(whole)
                    self.has_guessed_order |= not is_sure
            self._streams.append(joined)
        self._samples = Samples(self._all_batches(), self._replaced)

    def _reference_sizes(self, step: int) -> list[int]:
        return [self._samples.count(_read(microbatch.leaves)) for microbatch in self._reference_microbatches(step)]

    def _deal(self, job_step: int, reference_step: int) -> list[Leaves]:
        """Each rank's first microbatch comes before any rank's second, as they do in time."""
        turns = itertools.zip_longest(*(stream[job_step] for stream in self._streams))
        batches = [batch for turn in turns for batch in turn if batch is not None]
        return self._samples.regroup(batches, self._reference_sizes(reference_step))

    def _compare_with_reference(self, step: int, batches: Sequence[Leaves]) -> None:
        self.growth[step] = sum(map(self._samples.count, batches)) / sum(self._reference_sizes(step))
        if self.source != MODEL:
            return
        for microbatch, batch in zip(self._reference_microbatches(step), batches, strict=True):
            replaced = _read(microbatch.leaves)
            weighs_the_loss = any(not key.startswith(CALL) and leaf.dtype.kind == "f" for key, leaf in batch.items())
            self.may_mislead |= weighs_the_loss or self._samples.fill(replaced) != self._samples.fill(replaced | batch)

    @property
    def is_resized(self) -> bool:
        """Whether the reference is fed more or fewer samples than it would have had."""
        return any(not math.isclose(growth, 1) for growth in self.growth.values())

    def feed(self, store: Path) -> Feed:
        """Return the feed that gives the reference the job's global batch in each step."""
        feed: Feed = {}
        for step, batches in self._dealt.items():
            self._add(feed, store, step, batches)
        return feed

    def repeating_feed(self, store: Path, job_step: int, last_step: int) -> Feed:
        """Return the feed of a control run, which repeats one global batch."""
        feed: Feed = {}
        for step in range(1, last_step + 1):
            batches = self._deal(job_step, step)
            if step == PADDED_STEP and self._samples.has_padded:
                batches = list(map(self._samples.padded_further, batches))
            if step == DOUBLED_STEP:
                batches = list(map(self._samples.doubled, batches))
            self._add(feed, store, step, batches)
        return feed

    def _add(self, feed: Feed, store: Path, step: int, batches: Sequence[Leaves]) -> None:
        for microbatch, batch in zip(self._reference_microbatches(step), batches, strict=True):
            stored: dict[str, Any] = {}
            for key, leaf in batch.items():
                stored[key] = store_array(store, leaf) if isinstance(leaf, np.ndarray) else leaf
            for key, (rank, source, index, path) in microbatch.addresses:
                if key in stored:
                    feed.setdefault((rank, source, index), {})[path] = stored[key]


def _renamed(microbatch: SeenMicrobatch, keys: dict[str, str]) -> Leaves:
    return {keys[key]: leaf for key, leaf in _read(microbatch.leaves).items() if key in keys}
