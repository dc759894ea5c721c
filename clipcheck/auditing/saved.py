"""Keeps tensors and the process's state, and puts them back bit for bit."""

import gc
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from clipcheck.capture.chunks import chunks, copy_in_chunks, move
from clipcheck.torch_private import dtensor_state, local, restore_dtensor_state

_ALIGNMENT = 64
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class SavedTensor:
    """A tensor's object, its memory, and a copy of its bits on the host."""

    def __init__(self, tensor: Tensor, space: Tensor) -> None:
        """`space` holds as many bytes as this rank's elements do."""
        self.tensor = tensor
        self._state = dtensor_state(tensor) if isinstance(tensor, DTensor) else None
        self._local = local(tensor)
        self.memory = self._local.data
        self.copy = space.view(self.memory.dtype).view(self.memory.shape)
        self._chunks = chunks(self.memory.shape, self.memory.device)
        copy_in_chunks(self.memory, self.copy, self.memory.device)

    def is_intact(self) -> bool:
        """Return whether the tensor now has the bits that were saved."""
        now = local(self.tensor).detach()
        if (now.shape, now.dtype, now.device) != (self.copy.shape, self.copy.dtype, self.memory.device):
            return False
        return all(_have_equal_bits(move(chunk.of(self.copy), now.device), chunk.of(now)) for chunk in self._chunks)

    def reattach(self) -> bool:
        """Undo an assignment to `.data` or an in-place change of placements, and return whether there was one."""
        has_moved = _view_of(local(self.tensor)) != _view_of(self.memory)
        if isinstance(self.tensor, DTensor):
            restore_dtensor_state(self.tensor, self._state)
        if _view_of(self._local) != _view_of(self.memory):
            self._local.data = self.memory
        return has_moved

    def write_back(self) -> None:
        """Copy the saved bits into the tensor's memory."""
        copy_in_chunks(self.copy, self.memory, self.memory.device)


def _have_equal_bits(one: Tensor, other: Tensor) -> bool:
    """The bits are compared in the longest words that both are aligned to, since each word costs the same."""
    one, other = (side.resolve_conj().contiguous().as_strided((side.numel(),), (1,)) for side in (one, other))
    word = _WORDS[math.gcd(8, one.nbytes, one.storage_offset() * one.itemsize, other.storage_offset() * one.itemsize)]
    return torch.equal(one.view(word), other.view(word))


def _view_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def save(tensors: Sequence[Tensor]) -> list[SavedTensor]:
    """Copy tensors into one block on the host. NumPy asks for huge pages, which are several times faster to fill."""
    sizes = [local(tensor).nbytes for tensor in tensors]
    starts = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()
    block = torch.from_numpy(np.empty(starts[-1] + _ALIGNMENT, dtype=np.uint8))
    return [
        SavedTensor(tensor, block[start : start + size])
        for tensor, start, size in zip(tensors, starts, sizes, strict=False)
    ]


@contextmanager
def collecting_garbage(enabled: bool) -> Iterator[bool]:
    """Turn the garbage collector on or off for a while, and yield whether it was on."""
    was_enabled = gc.isenabled()
    (gc.enable if enabled else gc.disable)()
    try:
        yield was_enabled
    finally:
        (gc.enable if was_enabled else gc.disable)()


@contextmanager
def keep_random_state() -> Iterator[None]:
    """Put back the random state of Python, NumPy, torch and the current GPU, whatever happens inside."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
