"""The simulated GPU's random numbers, which are apart from the CPU's.

As in CUDA, the state is a seed and an offset. DTensor, Megatron and activation checkpointing all read and set it in
that form, to give ranks equal or different numbers.
"""

import contextlib
import hashlib
import struct
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

_STATE = struct.Struct("<QQ")
_DEFAULT_SEED = 67280421310721
_OFFSET_STEP = 4
"""CUDA's offsets are multiples of this."""


class DeviceGenerator:
    """Stands in for the default `torch.Generator` of a GPU."""

    def __init__(self) -> None:
        self._seed, self._offset = _DEFAULT_SEED, 0

    def manual_seed(self, seed: int) -> Self:
        """Start again from a seed."""
        self._seed, self._offset = int(seed) % 2**64, 0
        return self

    def initial_seed(self) -> int:
        """Return the seed."""
        return self._seed

    def get_offset(self) -> int:
        """Return how far the stream has been used."""
        return self._offset

    def set_offset(self, offset: int) -> None:
        """Move to another place in the stream."""
        self._offset = offset

    def get_state(self) -> Tensor:
        """Return the seed and the offset as 16 bytes."""
        return torch.frombuffer(bytearray(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8)

    def set_state(self, state: Tensor) -> None:
        """Put back what `get_state` returned."""
        self._seed, self._offset = _STATE.unpack(bytes(state.tolist()))

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Return a context in which the CPU's kernels draw this generator's next numbers, and none of their own."""
        host = torch.default_generator
        host_state = host.get_state()
        digest = hashlib.blake2b(_STATE.pack(self._seed, self._offset), digest_size=4).digest()
        host.manual_seed(int.from_bytes(digest))
        self._offset += _OFFSET_STEP
        try:
            yield
        finally:
            host.set_state(host_state)


GENERATOR = DeviceGenerator()


def install() -> None:
    """Make `torch.Generator("cuda")` give one of the CPU's, which is what the kernels take."""
    real = torch.Generator

    class StandsInForGenerator(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real)

    class Generator(metaclass=StandsInForGenerator):
        def __new__(cls, device: Any = "cpu") -> Any:
            return real("cpu" if torch.device(device).type == "cuda" else device)

    vars(torch).update(Generator=Generator)
