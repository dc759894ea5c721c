"""Turns a piece of a tensor into a few numbers that add up over the pieces, however the tensor is sharded.

The whole tensor is seen as a matrix G that is as square as its shape allows.

- The sketch is UᵀGV. Each row of G has a row of SIDE near-Gaussian numbers in U, and each column one in V.
- The checksum is the sum of each element's bits times A·b + a·B, modulo 2^64. A and a belong to its row, and B and b to
  its column. The capitals have 64 bits. The others have 9, so that products in float64 add them up exactly.

Those numbers depend only on the global index, and come from integer arithmetic, so every machine has the same. They
are part of the format of a recording.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from clipcheck.capture.chunks import Workspace, chunks
from clipcheck.capture.powers import power_by_rows, total_power
from clipcheck.capture.precision import matmul_dtype
from clipcheck.core.geometry import Box, Runs, box_shape, flat_positions, slice_runs, whole_box
from clipcheck.core.pieces import SIDE, Piece, Summary
from clipcheck.core.simulated import is_simulated

_PERIOD = 1 << 13
"""Indices up to this have numbers of their own. A higher one has those of its remainder, with signs by its quotient."""
_CPU_CHUNK = 1 << 19
_HIGH_WORD = 0x2545F4914F6CDD1D
_CONSTANT_SAMPLE = 1024
MOST_TERM_ELEMENTS = 1 << 16
"""A Partial term up to this size is kept whole, since the norm of a sum does not follow from those of its terms."""


def mix(values: np.ndarray) -> np.ndarray:
    """Hash unsigned 64-bit integers with the finaliser of SplitMix64."""
    values = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _hashes(side: int, purpose: int, indices: np.ndarray) -> np.ndarray:
    return mix(indices.astype(np.uint64) + np.uint64((2 * purpose + side) << 56))


@functools.cache
def _table(side: int) -> np.ndarray:
    """Each number is the sum of the four 16-bit parts of a hash, centred and scaled to a variance of 1."""
    parts = _hashes(side, 0, np.arange(_PERIOD * SIDE)).view(np.uint16).reshape(_PERIOD, SIDE, 4)
    return ((parts.sum(-1, dtype=np.int64) - 2 * 65535) * (math.sqrt(3) / 65536)).astype(np.float32)


class _Weights(NamedTuple):
    """The numbers of some rows of the matrix, or of some columns."""

    projection: Tensor
    large: Tensor
    small: Tensor

    def part(self, indices: range) -> Self:
        return type(self)(*(numbers[indices.start : indices.stop] for numbers in self))


def _numbers(side: int, indices: np.ndarray, device: torch.device) -> _Weights:
    quotients, remainders = np.divmod(indices, _PERIOD)
    projection = _table(side)[remainders]
    if quotients.any():
        bits = (_hashes(side, 1, quotients)[:, None] >> np.arange(SIDE, dtype=np.uint64)).astype(np.int8) & 1
        projection *= np.where(quotients[:, None] == 0, np.int8(1), 1 - 2 * bits)
    large = _hashes(side, 2, indices) | np.uint64(1)
    small = (_hashes(side, 3, indices) % np.uint64(511) + np.uint64(1)).astype(np.float64)
    return _Weights(*(torch.from_numpy(array).to(device) for array in (projection, large.view(np.int64), small)))


class _Side(NamedTuple):
    """The dims of a box that make up the rows of the matrix, or its columns."""

    shape: tuple[int, ...]
    runs: Box

    @property
    def length(self) -> int:
        return math.prod(box_shape(self.runs))


@functools.lru_cache(maxsize=1024)
def _as_matrix(shape: tuple[int, ...], runs: Box, span: tuple[int, int]) -> tuple[_Side, _Side, Runs]:
    """Return the rows and the columns of the box, and the runs of its flattened elements that the piece holds."""
    if len(shape) > 1:
        at = min(range(1, len(shape)), key=lambda dim: max(math.prod(shape[:dim]), math.prod(shape[dim:])))
        return _Side(shape[:at], runs[:at]), _Side(shape[at:], runs[at:]), (span,)
    width = math.isqrt(math.prod(shape) - 1) + 1
    side = _Side((width,), whole_box([width]))
    return side, side, slice_runs(runs[0], *span) if shape else (span,)


def _rectangles(start: int, stop: int, width: int) -> Iterator[tuple[range, range]]:
    """Yield the rows and columns that make up consecutive elements of a matrix."""
    while start < stop:
        row, column = divmod(start, width)
        if column or stop - start < width:
            rows, columns = range(row, row + 1), range(column, min(width, column + stop - start))
        else:
            rows, columns = range(row, row + min(_PERIOD, (stop - start) // width)), range(width)
        yield rows, columns
        start += len(rows) * len(columns)


class Summariser:
    """Works a chunk at a time, on the tensor's own device. Its buffers live as long as it does."""

    def __init__(self, device: torch.device) -> None:
        # MPS has no float64, and a simulated GPU is only a slower way to the CPU.
        self._device = torch.device("cpu") if device.type == "mps" or is_simulated(device) else device
        self._workspace = Workspace(self._device)
        self._has_exact_products = matmul_dtype(self._device) == "fp32"
        self._tables = [_numbers(side, np.arange(_PERIOD), self._device) for side in (0, 1)]
        self._last: list[tuple[tuple, _Weights] | None] = [None, None]
        self._views: dict[tuple[int, _Side, range], _Weights] = {}

    def _weights(self, number: int, side: _Side, local: range) -> _Weights:
        """Views of the tables cost no memory, so all are kept. Of other weights, only the last are."""
        if (number, side, local) in self._views:
            return self._views[number, side, local]
        last = self._last[number]
        if last is not None and last[0] == (side, local):
            return last[1]
        indices = flat_positions(side.shape, side.runs, local.start, local.stop)
        if isinstance(indices, range) and indices.stop <= _PERIOD:
            return self._views.setdefault((number, side, local), self._tables[number].part(indices))
        weights = _numbers(number, np.asarray(indices), self._device)
        self._last[number] = (side, local), weights
        return weights

    def _tiles(self, piece: Piece, values: Tensor, scale: float) -> Iterator[tuple[Tensor, _Weights, _Weights]]:
        """Yield rectangles of the matrix in fp32 or fp64, each with the weights of its rows and of its columns."""
        rows, columns, runs = _as_matrix(piece.shape, piece.runs, piece.span)
        dtype, width = torch.promote_types(values.dtype, torch.float32), columns.length
        for chunk in chunks(values.shape, self._device, _CPU_CHUNK):
            flat = chunk.of(values)
            if flat.dtype != dtype or flat.device != self._device or scale != 1 or not flat.is_contiguous():
                flat = self._workspace.load("values", flat, dtype)
                if scale != 1:
                    flat.mul_(scale)
            flat, at = flat.view(-1), 0
            for run in slice_runs(runs, chunk.start, chunk.stop):
                for down, across in _rectangles(*run, width):
                    tile = flat[at : at + len(down) * len(across)].view(len(down), len(across))
                    at += tile.numel()
                    for first in range(0, len(across), _PERIOD):
                        strip = slice(first, first + _PERIOD)
                        yield tile[:, strip], self._weights(0, rows, down), self._weights(1, columns, across[strip])

    def summarise(
        self, piece: Piece, values: Tensor, norms: Sequence[float], scale: float = 1.0, with_checksum: bool = True
    ) -> Summary:
        """Return the summary of `scale` times the values, with their power for each type of norm."""
        sketch = torch.zeros(SIDE, SIDE, dtype=torch.float64, device=self._device)
        checksums: list[Tensor] = []
        of_tiles: dict[float, list[Tensor]] = {p: [] for p in norms}
        for tile, down, across in self._tiles(piece, values, scale) if piece.size else ():
            for p in of_tiles:
                of_tiles[p].append(power_by_rows(tile, p))
            sketch += self._sketch(tile, down, across)
            if with_checksum:
                checksums += self._checksums(tile, down, across)
        powers = {p: total_power(of_tiles[p], p) for p in norms}
        kept = None
        if piece.team is not None and piece.size <= MOST_TERM_ELEMENTS:
            kept = values.to("cpu", torch.float64).numpy().ravel() * scale
        bits = _total(checksums) if with_checksum else None
        return Summary(piece, powers, sketch.cpu().numpy().ravel(), bits, values=kept)

    def power_and_sketch(self, piece: Piece, values: Tensor, scale: float) -> Tensor:
        """Return the sum of the squares and then the sketch, on the device. Unlike `summarise`, it never waits."""
        sums = torch.zeros(1 + SIDE * SIDE, dtype=torch.float64, device=self._device)
        for tile, down, across in self._tiles(piece, values, scale) if piece.size else ():
            sums[0] += power_by_rows(tile, 2.0)
            sums[1:] += self._sketch(tile, down, across).view(-1)
        return sums

    def _sketch(self, tile: Tensor, down: _Weights, across: _Weights) -> Tensor:
        wide = tile if self._has_exact_products else tile.double()
        return down.projection.to(wide.dtype).T @ (wide @ across.projection.to(wide.dtype))

    def _checksums(self, tile: Tensor, down: _Weights, across: _Weights) -> Iterator[Tensor]:
        """Yield terms of the checksum. The bits are read as signed words of 32, of which fp64 has two."""
        words = tile.unsqueeze(-1).view(torch.int32)
        for index in range(words.shape[-1]):
            bits = self._workspace.load("bits", words[..., index])
            terms = ((bits @ across.small).long() * down.large).sum() + (
                (down.small @ bits).long() * across.large
            ).sum()
            yield terms * _HIGH_WORD if index else terms


class Summarisers(dict[torch.device, Summariser]):
    """A summariser for each device, made when it is first needed."""

    def __missing__(self, device: torch.device) -> Summariser:
        return self.setdefault(device, Summariser(device))


def _total(checksums: Sequence[Tensor]) -> int:
    return int(torch.stack(list(checksums)).sum()) % 2**64 if checksums else 0


def is_constant(values: Tensor) -> bool:
    """Return whether the first elements are all equal, as those of a new bias or norm weight are."""
    first = next(iter(chunks(values.shape, torch.device("cpu"))), None)
    sample = values[first.key].reshape(-1)[:_CONSTANT_SAMPLE] if first else values
    return not sample.numel() or bool(sample.min() == sample.max())
