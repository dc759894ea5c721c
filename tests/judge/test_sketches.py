"""Sketches that are read on demand behave as one array of them would."""

import numpy as np
import pytest

from clipcheck.judge.joining.sketches import Sketches, Source


def scattered(chance):
    """Return sketches that lie in three sources in any order, and the array that they stand for."""
    stored = chance.normal(size=(3, 20, 256)).astype(np.float32)
    source, position = chance.integers(3, size=50), chance.integers(20, size=50)
    sources = [Source(lambda start, stop, block=block: block[start:stop]) for block in stored]
    return Sketches(sources, source, position), stored[source, position].astype(float)


@pytest.mark.parametrize("seed", range(20))
def test_every_operation_agrees_with_an_array(seed):
    chance = np.random.default_rng(seed)
    (first, whole), (second, rest) = scattered(chance), scattered(chance)
    kept, changed, values = chance.random(100) < 0.7, np.array([5, 1, 2]), chance.normal(size=(2, 256))
    sketches = first.times(3.0).followed_by(second).only(kept).replaced(changed, np.array([1, 0, 1]), values)
    expected = np.concatenate([3 * whole, rest])[kept]
    expected[changed] = values[[1, 0, 1]]
    for rows in (np.arange(len(sketches)), chance.integers(len(sketches), size=30), np.zeros(0, int)):
        assert np.array_equal(sketches[rows], expected[rows])
        keys = chance.integers(6, size=len(rows))
        sums = np.array([expected[rows[keys == key]].sum(0) for key in range(7)])
        assert np.allclose(sketches.sums(rows, keys, 7), sums, rtol=1e-12, atol=1e-12)


def test_only_the_rows_that_are_asked_for_are_read():
    asked = []

    def read(start, stop):
        asked.append((start, stop))
        return np.zeros((stop - start, 256))

    Sketches([Source(read)] * 2, np.repeat([0, 1], 1000), np.tile(np.arange(1000), 2))[np.array([7, 1007, 1008])]
    assert asked == [(7, 8), (7, 9)]
