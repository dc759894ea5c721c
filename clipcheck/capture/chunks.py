"""Reads tensors a chunk at a time on their own device, so that the extra memory there is bounded."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ROW = 512
"""A chunk is laid out in rows of this many elements, because the maximum of each row is far cheaper than an argmax."""
CPU_CHUNK = 1 << 18
"""This many elements stay in a CPU's cache."""
DEVICE_CHUNK = 1 << 21
"""This many elements make a kernel's launch worth its cost."""


class Chunk(NamedTuple):
    """Consecutive elements of a tensor, in row-major order."""

    start: int
    stop: int
    key: tuple[int | slice, ...]
    """The index that selects them as a view, whatever the tensor's strides are."""

    def of(self, tensor: Tensor) -> Tensor:
        """Return a view of these elements of a tensor."""
        return tensor[self.key] if self.key else tensor


def chunks(shape: Sequence[int], device: torch.device, cpu_chunk: int | None = None) -> list[Chunk]:
    """Return the chunks in which a tensor of this shape is read on this device."""
    size, limit = math.prod(shape), (cpu_chunk or CPU_CHUNK) if device.type == "cpu" else DEVICE_CHUNK
    return list(_split(shape, limit, 0, ())) if size else []


def _split(shape: Sequence[int], limit: int, start: int, key: tuple[int, ...]) -> Iterator[Chunk]:
    size, inner = math.prod(shape), math.prod(shape[1:])
    if size <= limit:
        yield Chunk(start, start + size, key)
    elif inner > limit:
        for index in range(shape[0]):
            yield from _split(shape[1:], limit, start + index * inner, (*key, index))
    else:
        for first in range(0, shape[0], limit // inner):
            last = min(first + limit // inner, shape[0])
            yield Chunk(start + first * inner, start + last * inner, (*key, slice(first, last)))


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on a device. A copy from the host does not wait for the device's earlier work."""
    return tensor if tensor.device == device else tensor.to(device, non_blocking=tensor.is_cpu)


def copy_in_chunks(source: Tensor, target: Tensor, device: torch.device) -> None:
    """Copy between the host and a device, so that a strided tensor needs no whole copy on the way."""
    for chunk in chunks(target.shape, device):
        chunk.of(target).copy_(chunk.of(source))


@dataclass(frozen=True)
class Elements:
    """One rank's elements of a gradient."""

    tensor: Tensor
    device: torch.device
    """Where they are worked on. `tensor` may be a copy on the host."""
    scale: float = 1.0
    terms: int = 1
    add_terms: Callable[[Tensor], Tensor] | None = None
    """For a Partial gradient, the collective that adds the terms of a chunk in float64."""

    def chunks(self) -> list[Chunk]:
        """Return the chunks in which they are read."""
        return chunks(self.tensor.shape, self.device)

    def own(self, chunk: Chunk) -> Tensor:
        """Return a chunk as this rank holds it."""
        return self._scaled(move(chunk.of(self.tensor), self.device))

    def summed(self, chunk: Chunk) -> Tensor:
        """Return a chunk with its Partial terms added."""
        return self.add_terms(self.own(chunk)) if self.add_terms else self.own(chunk)

    def at(self, positions: np.ndarray) -> Tensor:
        """Return a few elements as this rank holds them."""
        return self._scaled(self.tensor.take(move(torch.from_numpy(positions), self.tensor.device)))

    def _scaled(self, values: Tensor) -> Tensor:
        return values if self.scale == 1 else values * self.scale


class Workspace:
    """Named buffers on one device that every chunk reuses. On the CPU, fresh memory costs more than the arithmetic."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[str, Tensor] = {}
        self._views: dict[tuple[str, tuple[int, ...], torch.dtype], Tensor] = {}

    def empty(self, buffer: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float64) -> Tensor:
        """Return an uninitialised tensor in a buffer."""
        key = buffer, shape, dtype
        if key not in self._views:
            size = math.prod(shape) * dtype.itemsize
            if buffer not in self._buffers or self._buffers[buffer].numel() < size:
                self._buffers.pop(buffer, None)
                self._views.clear()
                self._buffers[buffer] = torch.empty(size, dtype=torch.uint8, device=self.device)
            self._views[key] = self._buffers[buffer][:size].view(dtype).view(shape)
        return self._views[key]

    def load(self, buffer: str, values: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """Return a contiguous copy of a chunk, in a buffer."""
        return self.empty(buffer, values.shape, dtype).copy_(values)

    def as_rows(self, buffer: str, values: Tensor) -> Tensor:
        """Return a chunk as rows, for reading only. It is copied only if it must be, and then filled up with zeros."""
        size = values.numel()
        if size % ROW == 0 and values.is_contiguous():
            return values.view(-1, ROW)
        rows = self.empty(buffer, (math.ceil(size / ROW), ROW), values.dtype)
        rows[-1].zero_()
        self.load(buffer, values, values.dtype)
        return rows

    @functools.cached_property
    def _weights(self) -> Tensor:
        count = 2 * ROW + max(CPU_CHUNK, DEVICE_CHUNK) // ROW
        odd = np.random.default_rng(0).integers(-(2**63), 2**63, count, dtype=np.int64) | 1
        return torch.from_numpy(odd).to(self.device)

    def checksum(self, values: Tensor) -> Tensor:
        """Return a chunk's checksum, on the device. It treats -0.0 as 0.0, and uses "clipped", "narrow" and "wide".

        The bits are read as integers, and added exactly along each row and each column. A changed element or a swap
        always shows in those sums. Random odd weights then join them into one number, modulo 2^64.
        """
        rows = self.as_rows("clipped", values)
        word = torch.int16 if rows.dtype.itemsize == 2 else torch.int32
        words = torch.add(rows, 0.0, out=self.empty("narrow", rows.shape, rows.dtype)).view(word)
        wide = self.load("wide", words, torch.int64)
        sums = torch.cat([wide.sum(0), wide.sum(1)])
        return sums.mul_(self._weights[: sums.numel()]).sum()


def join_checksums(of_chunks: Sequence[Tensor]) -> int:
    """Return a tensor's checksum, given those of its chunks in order."""
    if not of_chunks:
        return 0
    digest = hashlib.blake2b(torch.stack(list(of_chunks)).cpu().numpy().tobytes(), digest_size=7).digest()
    return int.from_bytes(digest, "little")
