"""Carries the simulated collectives over gloo. Every message says what it is, so that ranks can compare."""

import json
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_FIRST_PART = 512
"""Most messages fit in this many bytes, and then take one round."""
_LENGTH = 8


class Message(NamedTuple):
    """Holds what one rank contributes to one operation."""

    call: str
    """This describes the operation in words. Ranks agree if theirs are equal."""
    tensors: list[Tensor]
    """These are flat, and on the CPU."""


def _encode(message: Message) -> bytes:
    kinds = [(str(tensor.dtype).removeprefix("torch."), tensor.numel()) for tensor in message.tensors]
    values = (tensor.clone().view(torch.uint8).numpy().tobytes() for tensor in message.tensors if tensor.numel())
    body = b"".join([json.dumps([message.call, kinds]).encode(), b"\n", *values])
    return (_LENGTH + len(body)).to_bytes(_LENGTH) + body


def _length(data: bytes) -> int:
    return int.from_bytes(data[:_LENGTH])


def _decode(data: bytes) -> Message:
    header, _, values = data[_LENGTH:].partition(b"\n")
    call, kinds = json.loads(header)
    tensors, start = [], 0
    for name, count in kinds:
        dtype = getattr(torch, name)
        size = count * dtype.itemsize
        tensors.append(_padded(values[start:], size).view(dtype) if size else torch.empty(0, dtype=dtype))
        start += size
    return Message(call, tensors)


def _padded(data: bytes, size: int) -> Tensor:
    return torch.frombuffer(bytearray(data[:size].ljust(size)), dtype=torch.uint8)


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
        own = _encode(message)
        received = self._gather(own, _FIRST_PART)
        if (longest := max(map(_length, received))) > _FIRST_PART:
            received = self._gather(own, longest)
        return list(map(_decode, received))

    def _gather(self, data: bytes, size: int) -> Sequence[bytes]:
        own = _padded(data, size)
        parts = [torch.empty_like(own) for _ in range(self.size)] if self.size > 1 else [own]
        if self.size > 1:
            self._gloo.allgather([parts], [own]).wait()
        return [part.numpy().tobytes() for part in parts]

    def send(self, message: Message, peer: int) -> Callable[[], object]:
        """Post a send, and return a function that waits for the peer's receive. As in NCCL, they match in order."""
        self._sends += 1
        data = _encode(message)
        notice = self._gloo.send([torch.tensor([len(data), self._sends])], peer, 0)
        body = self._gloo.send([_padded(data, len(data))], peer, self._sends)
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
            return _decode(body.numpy().tobytes())

        return wait
