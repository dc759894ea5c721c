"""Where the elements of a piece lie in the whole tensor."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from clipcheck.core.geometry import Place, cut
from clipcheck.core.pieces import Piece, Runs

_CHUNK = 1 << 20


def whole(shape: Sequence[int]) -> tuple[Runs, ...]:
    """Return the runs of a whole tensor."""
    return tuple(((0, size),) for size in shape)


def length(runs: Runs) -> int:
    """Return how many indices the runs hold."""
    return sum(stop - start for start, stop in runs)


def part(runs: Runs, start: int, stop: int) -> Runs:
    """Return the indices from the `start`-th to before the `stop`-th."""
    found, passed = [], 0
    for first, last in runs:
        low, high = max(first, first + start - passed), min(last, first + stop - passed)
        if low < high:
            found.append((low, high))
        passed += last - first
    return tuple(found)


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    size = math.ceil(length(runs) / count)
    return part(runs, index * size, (index + 1) * size)


def runs_after(shape: tuple[int, ...], cuts: Iterable[tuple[Place, int, int]]) -> tuple[Runs, ...]:
    """Return the indices that are left by some placements, each with its axis's size and our index.

    A strided shard first splits its dim into `split_factor` chunks, and takes its share of each. Where the axes to its
    right then pick one of those chunks, as under FSDP with TP, a single run is left.
    """
    cuts = [each for each in cuts if each[0].splits]
    found: list[Runs] = []
    for dim, size in enumerate(shape):
        own = [(place._replace(dim=0), count, index) for place, count, index in cuts if place.dim % len(shape) == dim]
        strided = [(at, place) for at, (place, _, _) in enumerate(own) if place.kind == "_StridedShard"]
        if all(
            place.split_factor == math.prod(c for p, c, _ in own[at:] if p.kind == "Shard") for at, place in strided
        ):
            (indices,) = cut((size,), own)
            found.append(((indices.start, indices.start + len(indices)),))
            continue
        runs: Runs = ((0, size),)
        for place, count, index in own:
            chunks = [_chunk(runs, place.split_factor, each) for each in range(place.split_factor)]
            runs = tuple(run for chunk in chunks for run in _chunk(chunk, count, index))
        found.append(runs)
    return tuple(found)


def flat_positions(shape: Sequence[int], runs: Sequence[Runs], start: int, stop: int) -> range | np.ndarray:
    """Return where some consecutive elements of a box lie in the flattened whole."""
    if not shape:
        return range(start, stop)
    if len(runs[0]) == 1 and tuple(runs[1:]) == whole(shape[1:]):
        offset = runs[0][0][0] * math.prod(shape[1:])
        return range(offset + start, offset + stop)
    local = np.unravel_index(np.arange(start, stop), [length(each) for each in runs])
    return np.ravel_multi_index([_to_global(own, indices) for own, indices in zip(runs, local, strict=True)], shape)


def _to_global(runs: Runs, indices: np.ndarray) -> np.ndarray:
    starts, stops = np.array(runs).T
    ends = np.cumsum(stops - starts)
    run = np.searchsorted(ends, indices, side="right")
    return indices + (stops - ends)[run]


def selector(piece: Piece, start: int, stop: int) -> slice | np.ndarray:
    """Return the index that selects some of a piece's elements from the flattened whole."""
    positions = flat_positions(piece.shape, piece.runs, piece.span[0] + start, piece.span[0] + stop)
    return slice(positions.start, positions.stop) if isinstance(positions, range) else positions


def fill(whole: np.ndarray, piece: Piece, values: np.ndarray) -> None:
    """Write a piece's values into their places in the whole tensor."""
    flat, values = whole.reshape(-1), values.reshape(-1)
    for start in range(0, piece.size, _CHUNK):
        stop = min(start + _CHUNK, piece.size)
        flat[selector(piece, start, stop)] = values[start:stop]


def assemble(pieces: Sequence[tuple[Piece, np.ndarray]]) -> np.ndarray:
    """Return the whole tensor, from pieces and their values. Where two overlap, the later counts."""
    whole = np.zeros(pieces[0][0].shape, np.result_type(*(values for _, values in pieces)))
    for piece, values in pieces:
        fill(whole, piece, values)
    return whole
