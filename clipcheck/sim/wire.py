"""Carries the simulated collectives over gloo. Every message says what it is, so that ranks can compare."""

import functools
import json
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FIRST_PART = 8192
"""Most messages fit in this many bytes, and then take one round."""
_LENGTHS = struct.Struct("<QQ")


class Message(NamedTuple):
    """Holds what one rank contributes to one operation."""

    call: str
    """This describes the operation in words. Ranks agree if theirs are equal."""
    tensors: list[Tensor]
    """These are flat, and on the CPU."""


def _encode(message: Message) -> bytes:
    """Return the bytes of the whole length, of the header's length, of the header, and of each tensor."""
    kinds = [(str(tensor.dtype).removeprefix("torch."), tensor.numel()) for tensor in message.tensors]
    header = json.dumps([message.call, kinds]).encode()
    values = [tensor.clone().view(torch.uint8).numpy().tobytes() for tensor in message.tensors if tensor.numel()]
    length = _LENGTHS.size + len(header) + sum(map(len, values))
    return b"".join([_LENGTHS.pack(length, len(header)), header, *values])


def _decode(data: memoryview) -> Message:
    start = _LENGTHS.size + _LENGTHS.unpack_from(data)[1]
    call, kinds = _read_header(bytes(data[_LENGTHS.size : start]))
    tensors = []
    for name, count in kinds:
        dtype = getattr(torch, name)
        size = count * dtype.itemsize
        tensors.append(_as_tensor(data[start : start + size], dtype) if size else torch.empty(0, dtype=dtype))
        start += size
    return Message(call, tensors)


_read_header = functools.lru_cache(maxsize=256)(json.loads)


def _as_tensor(data: bytes | memoryview, dtype: torch.dtype = torch.uint8) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype)


class Wire:
    """Sends and receives for one rank in one group."""

    def __init__(self, gloo: Any) -> None:
        self.rank: int = gloo.rank()
        self.size: int = gloo.size()
        self.collectives = 0
        """This is NCCL's sequence number, which leaves out sends and receives."""
        self._gloo = gloo
        self._sends = 0

    def exchange(self, message: Message) -> list[Message]:
        """Return every rank's message. This blocks, so ranks that take two groups in opposite orders deadlock."""
        self.collectives += 1
        if self.size == 1:
            return [Message(message.call, [tensor.clone() for tensor in message.tensors])]
        encoded = _encode(message)
        received = self._gather(encoded, _FIRST_PART)
        if (longest := max(_LENGTHS.unpack_from(data)[0] for data in received)) > _FIRST_PART:
            received = self._gather(encoded, longest)
        return list(map(_decode, received))

    def _gather(self, data: bytes, size: int) -> Sequence[memoryview]:
        parts = torch.empty(self.size, size, dtype=torch.uint8)
        self._gloo.allgather([list(parts.unbind())], [_as_tensor(data[:size].ljust(size))]).wait()
        return [part.data for part in parts.numpy()]

    def send(self, message: Message, peer: int) -> Callable[[], object]:
        """Post a send, and return a function that waits for the peer's receive. As in NCCL, they match in order."""
        self._sends += 1
        data = _as_tensor(_encode(message))
        notice = self._gloo.send([torch.tensor([len(data), self._sends])], peer, 0)
        body = self._gloo.send([data], peer, self._sends)
        threading.Thread(target=body.wait, daemon=True).start()  # keeps the buffer until the peer has read it
        return notice.wait

    def receive(self, peer: int) -> Callable[[], Message]:
        """Post a receive, and return a function that waits for the message."""
        notice = torch.zeros(2, dtype=torch.int64)
        posted = self._gloo.recv([notice], peer, 0)

        def wait() -> Message:
            posted.wait()
            size, tag = notice.tolist()
            body = torch.empty(size, dtype=torch.uint8)
            self._gloo.recv([body], peer, tag).wait()
            return _decode(body.numpy().data)

        return wait
