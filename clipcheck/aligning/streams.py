"""Finds, in what the ranks logged, which microbatches a run trained on in each step.

A stream is the microbatches of the ranks that share them, as those of TP and PP do. The streams of a run together are
its global batch.
"""

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from clipcheck.aligning.records import CALL, MODEL, Array, Event, SeenBatch, Trained

LOADER = "loader"


class CannotFeed(Exception):
    """A job's batches cannot be given to the reference in this way. The message says why."""


class Address(NamedTuple):
    """Where one leaf of a microbatch enters one rank."""

    rank: int
    source: str
    number: int
    """The index of the batch among those of its source."""
    path: str


@dataclass
class SeenMicrobatch:
    """The data of one forward and backward pass, by keys that mean the same in every run."""

    leaves: dict[str, Any] = field(default_factory=dict)
    addresses: list[tuple[str, Address]] = field(default_factory=list)

    def add(self, rank: int, batch: SeenBatch, prefix: str = "") -> None:
        """Take in the leaves of something that a rank logged."""
        if batch.leaves is None:
            raise CannotFeed("its DataLoader is read too far ahead")
        for path, leaf in batch.leaves.items():
            self.leaves[prefix + path] = leaf
            self.addresses.append((prefix + path, Address(rank, batch.source, batch.index, path)))

    def joined(self, other: "SeenMicrobatch") -> "SeenMicrobatch":
        """Return this microbatch, with what other ranks have of it."""
        return SeenMicrobatch(other.leaves | self.leaves, [*self.addresses, *other.addresses])

    def later(self, indices: dict[int, int]) -> "SeenMicrobatch":
        """Return the microbatch that each rank takes so many batches later."""
        addresses = [(key, at._replace(number=at.number + indices[at.rank])) for key, at in self.addresses]
        return dataclasses.replace(self, addresses=addresses)


@dataclass
class BatchStream:
    """The microbatches of some ranks, by step."""

    ranks: list[int]
    steps: dict[int, list[SeenMicrobatch]]
    per_step: dict[int, int]
    """How many batches each rank takes from the source in its last step."""

    def microbatches(self, step: int) -> list[SeenMicrobatch]:
        """Return those of a step. One that was not seen is taken to be like the last that was."""
        if step in self.steps:
            return self.steps[step]
        last = max(self.steps)
        indices = {rank: (step - last) * count for rank, count in self.per_step.items()}
        return [microbatch.later(indices) for microbatch in self.steps[last]]

    def joined(self, other: "BatchStream") -> "BatchStream":
        """Return the stream, with ranks that share it or that hold other leaves of it."""
        steps = {}
        for step in self.steps.keys() & other.steps.keys():
            if len(self.steps[step]) != len(other.steps[step]):
                raise CannotFeed("its ranks make different numbers of passes")
            steps[step] = list(map(SeenMicrobatch.joined, self.steps[step], other.steps[step]))
        return BatchStream([*self.ranks, *other.ranks], steps, self.per_step | other.per_step)

    @property
    def keys(self) -> frozenset[str]:
        """The keys of its arrays."""
        return frozenset(key for step, key, _ in self.contents)

    @property
    def contents(self) -> tuple[tuple[int, str, Array], ...]:
        """Its arrays, each with its step and key. They are equal between ranks that share their batches."""
        arrays = []
        for step, microbatches in sorted(self.steps.items()):
            for microbatch in microbatches:
                arrays += [(step, key, leaf) for key, leaf in microbatch.leaves.items() if isinstance(leaf, Array)]
        return tuple(arrays)


def find_streams(logs: Sequence[Sequence[Event]], source: str, steps: Sequence[int]) -> list[BatchStream]:
    """Return a run's streams, from each rank's log. `source` is LOADER or MODEL."""
    by_keys: dict[frozenset[str], dict[tuple, BatchStream]] = {}
    for rank, log in enumerate(logs):
        logged = [event for event in log if isinstance(event, SeenBatch)]
        trained = {event.index for event in log if isinstance(event, Trained)}
        stream = _from_loader(rank, logged) if source == LOADER else _from_model(rank, logged, trained)
        stream.steps = {step: stream.steps[step] for step in steps if step in stream.steps}
        if stream.keys:
            alike = by_keys.setdefault(stream.keys, {})
            earlier = alike.get(stream.contents)
            alike[stream.contents] = stream if earlier is None else earlier.joined(stream)
    if not by_keys:
        raise CannotFeed("it has no DataLoader" if source == LOADER else "no tensor was seen to enter its model")
    return _join_stages([list(alike.values()) for alike in by_keys.values()])


def _join_stages(stages: list[list[BatchStream]]) -> list[BatchStream]:
    """A pipeline's first stage has the inputs, and its last the labels. One between may have only constants."""
    streams = max(stages, key=len)
    for stage in stages:
        if len(stage) not in (1, len(streams)):
            raise CannotFeed("its pipeline stages have different numbers of batches")
    for stage in [stage for stage in stages if stage is not streams]:
        streams = list(map(BatchStream.joined, streams, stage * (len(streams) // len(stage))))
    return streams


def _stream(rank: int, steps: dict[int, list[SeenMicrobatch]], batches: Sequence[SeenBatch]) -> BatchStream:
    last_step = max(steps, default=0)
    return BatchStream([rank], steps, {rank: sum(batch.step == last_step for batch in batches)})


def _from_loader(rank: int, logged: Sequence[SeenBatch]) -> BatchStream:
    source = _training_loader(logged)
    first_call = next((position for position, batch in enumerate(logged) if batch.source == MODEL), len(logged))
    started = [batch.owner for batch in logged[:first_call] if batch.source == source]
    earlier = set(started) - set(started[-1:])  # such as a pass that only takes statistics
    batches = [batch for batch in logged if batch.source == source and batch.owner not in earlier]
    passes: dict[int, list[SeenBatch]] = {}
    for batch in batches:
        passes.setdefault(batch.owner, []).append(batch)
    ahead = _batches_read_ahead(next(iter(passes.values()), []))
    steps: dict[int, list[SeenMicrobatch]] = {}
    for fetches in passes.values():
        for position, batch in enumerate(fetches):
            if batch.is_end or (position + ahead >= len(fetches) and not fetches[-1].is_end):
                continue
            microbatch = SeenMicrobatch()
            microbatch.add(rank, batch)
            steps.setdefault(fetches[min(position + ahead, len(fetches) - 1)].step, []).append(microbatch)
    return _stream(rank, steps, batches)


def _training_loader(logged: Sequence[SeenBatch]) -> str:
    """Return the DataLoader that was most often the last to yield before the model trained, and in the most steps."""
    precedes: collections.Counter[str] = collections.Counter()
    steps: dict[str, set[int]] = {}
    last = ""
    for batch in logged:
        if batch.source == MODEL:
            precedes[last] += 1
            last = ""
        else:
            steps.setdefault(batch.source, set()).add(batch.step)
            last = batch.source
    return max(steps, key=lambda source: (precedes[source], len(steps[source])), default="")


def _batches_read_ahead(fetches: Sequence[SeenBatch]) -> int:
    """A loop that reads ahead takes that many more batches in its first step than in its second."""
    counts = list(collections.Counter(batch.step for batch in fetches).values())
    return max(counts[0] - counts[1], 0) if len(counts) > 1 else 0


def _from_model(rank: int, logged: Sequence[SeenBatch], trained: set[int]) -> BatchStream:
    """A microbatch starts whenever a step's first module is called or, if it takes several calls, after a backward."""
    batches = [batch for batch in logged if batch.source == MODEL]
    steps: dict[int, list[SeenMicrobatch]] = {}
    for step in dict.fromkeys(batch.step for batch in batches):
        of_step = _without_dry_runs([batch for batch in batches if batch.step == step], trained)
        microbatches = _microbatches(rank, of_step, waits_for_backward=False)
        if len({tuple(microbatch.leaves) for microbatch in microbatches}) > 1:
            microbatches = _microbatches(rank, of_step, waits_for_backward=True)
        steps[step] = microbatches
    return _stream(rank, steps, batches)


def _without_dry_runs(batches: list[SeenBatch], trained: set[int]) -> list[SeenBatch]:
    """Leave out the calls of a module that come before the first which trains it, as a pipeline's to find shapes do."""
    for position, batch in enumerate(batches):
        if batch.index in trained:
            is_repeat = any(earlier.owner == batch.owner for earlier in batches[:position])
            return batches[position:] if is_repeat else batches
    return batches


def _microbatches(rank: int, batches: Sequence[SeenBatch], waits_for_backward: bool) -> list[SeenMicrobatch]:
    microbatches: list[SeenMicrobatch] = []
    first: SeenBatch | None = None
    counts: collections.Counter[str] = collections.Counter()
    for batch in batches:
        is_again = first is not None and batch.owner == first.owner
        is_due = first is not None and (batch.backwards > first.backwards or not waits_for_backward)
        if batch.place == CALL and (first is None or (is_again and is_due)):
            first, counts = batch, collections.Counter()
            microbatches.append(SeenMicrobatch())
        if first is not None:
            microbatches[-1].add(rank, batch, f"{batch.place} {counts[batch.place]} ")
            counts[batch.place] += 1
    return microbatches
