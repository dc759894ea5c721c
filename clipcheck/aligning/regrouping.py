"""Deals the samples of some microbatches into others, of other sizes.

Samples lie along the first dim. An array whose first dim is a multiple of job, as that of flattened labels is, has
that many entries for each.
"""

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clipcheck.aligning.streams import CannotFeed

Leaves = dict[str, Any]
"""Arrays, lists and numbers, by their keys."""
Count = Callable[[np.ndarray], int]

_COUNTS: tuple[Count, ...] = (
    lambda mask: int((mask == 0).sum()),
    lambda mask: int((mask != 0).sum()),
    lambda labels: int((labels >= 0).sum()),
)
_COUNTER_WORDS = ("count", "num", "tokens")
_IGNORED_LABEL = -100
_LABEL_WORDS = ("label", "target", "cross_entropy", "nll_loss")
_PADDED_SHARE = 0.25
"""An id is the padding if this share of the rows ends, or starts, with a run of it."""


def _arrays(batches: Sequence[Leaves], key: str) -> list[np.ndarray]:
    return [batch[key] for batch in batches if isinstance(batch.get(key), np.ndarray) and batch[key].ndim]


def _is_constant(arrays: Sequence[np.ndarray]) -> bool:
    return all(np.array_equal(array, arrays[0]) for array in arrays)


def _is_mask(arrays: Sequence[np.ndarray]) -> bool:
    return all(((array == 0) | (array == 1)).all() for array in arrays)


class Samples:
    """Knows, from all the batches of both runs, which leaves belong to samples, and how they are padded."""

    def __init__(self, job: Sequence[Leaves], reference: Sequence[Leaves]) -> None:
        self._batches = [*job, *reference]
        keys = [key for key in job[0] if len(_arrays(job, key)) == len(job) and _arrays(reference, key)]
        if not keys:
            raise CannotFeed("its batches and the reference's have no tensor in common")
        constant = {key for key in keys if _is_constant(_arrays(job, key)) and _is_constant(_arrays(reference, key))}
        varying = [key for key in keys if key not in constant]
        self.main = min(varying or keys, key=lambda key: job[0][key].ndim < 2)
        """The key of the input, whose first dim counts the samples."""
        self._keys = []
        for key in keys:
            divides = all(len(batch[key]) % self.count(batch) == 0 for batch in self._batches if key in batch)
            has_equal_rows = _is_constant(list(job[0][key]))
            if divides and (key in varying or key == self.main or has_equal_rows):
                self._keys.append(key)
        self._flat = {key for key in self._keys if any(len(batch[key]) != self.count(batch) for batch in job)}
        self._lists = [key for key in job[0] if all(self._has_one_for_each(batch, key) for batch in job)]
        self._counters = self._find_counters()
        self._strays = [key for key in varying if key not in self._keys and key not in self._counters]
        self.has_padded = False

    def count(self, batch: Leaves) -> int:
        """Return the number of samples in a batch."""
        if not _arrays([batch], self.main) or not len(batch[self.main]):
            raise CannotFeed("some of its batches are empty, or unlike the others")
        return len(batch[self.main])

    def _has_one_for_each(self, batch: Leaves, key: str) -> bool:
        return isinstance(batch.get(key), list | tuple) and len(batch[key]) == self.count(batch)

    def _find_counters(self) -> dict[str, tuple[str, Count]]:
        """Return, for each number that counts the labels or the padding of its batch, their key and how it counts."""
        counters = {}
        for key in self._batches[0]:
            batches = [batch for batch in self._batches if key in batch]
            numbers = [np.asarray(batch[key]) for batch in batches]
            is_integer = all(number.dtype.kind == "i" and number.size == 1 for number in numbers)
            if not is_integer or key in self._keys or not any(word in key for word in _COUNTER_WORDS):
                continue
            for counted, count in itertools.product(self._keys, _COUNTS):
                if [number.item() for number in numbers] != [count(batch[counted]) for batch in batches]:
                    continue
                # Without padding several counts fit. One that leaves padding out is then the likely one.
                if key not in counters or not count(np.array(self._padding(counted))):
                    counters[key] = counted, count
        return counters

    def _by_sample(self, batch: Leaves, key: str) -> np.ndarray:
        array = batch[key]
        return array.reshape(self.count(batch), -1, *array.shape[1:]) if key in self._flat else array

    def _as_given(self, by_sample: np.ndarray, key: str) -> np.ndarray:
        return by_sample.reshape(-1, *by_sample.shape[2:]) if key in self._flat else by_sample

    def _padding(self, key: str) -> Any:
        arrays = _arrays(self._batches, key)
        if _is_mask(arrays):
            return int("pad" in key)  # a mask of the padding, and not of the tokens
        if arrays[0].dtype.kind == "f":
            return 0
        if (lowest := min(array.min() for array in arrays)) < 0:
            return lowest
        by_sample = [self._by_sample(batch, key) for batch in self._batches if _arrays([batch], key)]
        rows = [row for array in by_sample if array.ndim == 2 and array.shape[1] > 1 for row in array]
        for end, beside in ((-1, -2), (0, 1)):
            for value, count in collections.Counter(row[end] for row in rows if row[end] == row[beside]).most_common(1):
                if count >= _PADDED_SHARE * len(rows):
                    return value
        return _IGNORED_LABEL if any(word in key.lower() for word in _LABEL_WORDS) else 0

    def _padded(self, array: np.ndarray, shape: Sequence[int], key: str) -> np.ndarray:
        widths = [(0, 0), *((0, wanted - size) for size, wanted in zip(array.shape[1:], shape, strict=True))]
        if not any(after for _, after in widths):
            return array
        self.has_padded = True
        return np.pad(array, widths, constant_values=self._padding(key))

    def _gather(self, parts: Sequence[tuple[Leaves, slice]]) -> Leaves:
        gathered: Leaves = {}
        for key in self._keys:
            arrays = [self._by_sample(batch, key)[rows] for batch, rows in parts]
            shape = [max(sizes) for sizes in zip(*(array.shape[1:] for array in arrays), strict=True)]
            gathered[key] = self._as_given(np.concatenate([self._padded(part, shape, key) for part in arrays]), key)
        for key in self._lists:
            gathered[key] = [item for batch, rows in parts for item in batch[key][rows]]
        for key, (counted, count) in self._counters.items():
            given, total = parts[0][0][key], count(gathered[counted])
            gathered[key] = np.full_like(given, total) if isinstance(given, np.ndarray) else total
        return gathered

    def regroup(self, batches: Sequence[Leaves], sizes: Sequence[int]) -> list[Leaves]:
        """Return the samples in one batch for each of the reference's, whose sizes they keep if they can."""
        if len(batches) == len(sizes):
            return list(batches)
        if self._strays:
            raise CannotFeed(
                f"it has {len(batches)} microbatches in a step and the reference {len(sizes)}, and they cannot be "
                f"regrouped, since `{self._strays[0]}` has no entry for each sample"
            )
        left = collections.deque((batch, 0) for batch in batches)
        total = sum(map(self.count, batches))
        if total != sum(sizes) and total % len(sizes):
            raise CannotFeed(f"its {total} samples cannot be dealt evenly into {len(sizes)} microbatches")
        regrouped = []
        for size in sizes if total == sum(sizes) else [total // len(sizes)] * len(sizes):
            parts = []
            while size:
                batch, start = left.popleft()
                stop = min(start + size, self.count(batch))
                parts.append((batch, slice(start, stop)))
                size -= stop - start
                if stop < self.count(batch):
                    left.appendleft((batch, stop))
            regrouped.append(self._gather(parts))
        return regrouped

    def doubled(self, batch: Leaves) -> Leaves:
        """Return a batch that has each sample twice."""
        return batch | self._gather([(batch, slice(None))] * 2)

    def padded_further(self, batch: Leaves) -> Leaves:
        """Return a batch with more padding: as long as the longest that was seen, and at least one longer."""
        length = batch[self.main].shape[1]
        longer = max(length + 1, *(array.shape[1] for array in _arrays(self._batches, self.main)))
        padded = dict(batch)
        for key in self._keys:
            array = self._by_sample(batch, key)
            if len({seen.shape[1:] for seen in self._all_by_sample(key)}) > 1:
                shape = [longer if size == length else size for size in array.shape[1:]]
                padded[key] = self._as_given(self._padded(array, shape, key), key)
        return padded

    def _all_by_sample(self, key: str) -> list[np.ndarray]:
        return [self._by_sample(batch, key) for batch in self._batches if key in batch]

    def fill(self, batch: Leaves) -> list[float]:
        """Return figures that differ between two batches if a count of their tokens, for each sample, could."""
        figures = [math.prod(batch[self.main].shape[1:]) * 1.0]
        for key in self._keys:
            arrays = _arrays(self._batches, key)
            if _is_mask(arrays):
                figures.append(float(np.mean(batch[key])))
            elif arrays[0].dtype.kind == "i" and (self._padding(key) or self.has_padded):
                figures.append(float(np.mean(batch[key] == self._padding(key))))
        return figures

    def join_sequences(self, parts: Sequence[Leaves]) -> tuple[Leaves, bool]:
        """Return the batch that ranks have split along its second dim, and whether its positions showed the order."""
        length = parts[0][self.main].shape[1]
        whole, by_sample = dict(parts[0]), {}
        for key in parts[0]:
            arrays = [self._by_sample(part, key) for part in parts if _arrays([part], key)]
            if arrays and arrays[0].shape[1:2] == (length,):
                by_sample[key] = np.concatenate(arrays, axis=1)
            elif arrays and arrays[0].shape == (length,) and key not in self._keys:
                by_sample[key] = np.concatenate(arrays)[None]
        in_order = np.arange(length * len(parts))
        positions = [array[0] for array in by_sample.values() if np.array_equal(np.sort(array[0], axis=0), in_order)]
        order = np.argsort(positions[0]) if positions else in_order
        for key, array in by_sample.items():
            is_one_row = parts[0][key].ndim == 1 and key not in self._keys
            whole[key] = array[0, order] if is_one_row else self._as_given(array[:, order], key)
        return whole, bool(positions)
