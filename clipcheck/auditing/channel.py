"""Exchanges typed records between the ranks of an audit, as MessagePack on a gloo group that the job does not use."""

import weakref
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import numpy as np
import torch
import torch.distributed as dist

from clipcheck.core.errors import InputError

T = TypeVar("T")

_LONGEST_WAIT = 1e6
"""This many seconds stand for a timeout of inf."""

_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""There is one for each default group, so that a job of many audits makes only one."""


def _decode(kind: type, values: list[float]) -> np.ndarray:
    return np.array(values, dtype=np.float64)


class Channel:
    """Joins all the ranks of the job. Without a process group, the job is one rank."""

    def __init__(self) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if self.size > 1 and dist.get_backend() == "fake":
            raise InputError(
                'clipcheck.audit: the default process group is "fake", so the other ranks do not exist. '
                "Audit a job that has real ranks."
            )
        if self.size > 1 and dist.group.WORLD not in _groups:
            _groups[dist.group.WORLD] = dist.new_group(backend="gloo")

    def gather(self, value: T, kind: Any, timeout: float | None = None) -> list[T]:
        """Return each rank's value, decoded as the type `kind`.

        Raises TimeoutError if the other ranks have not all come within `timeout` seconds.
        """
        decoder = msgspec.msgpack.Decoder(kind, dec_hook=_decode)
        data = msgspec.msgpack.encode(value, enc_hook=np.ndarray.tolist)
        return [decoder.decode(message) for message in self._gather_bytes(data, timeout)]

    def _gather_bytes(self, data: bytes, timeout: float | None) -> list[bytes]:
        if self.size == 1:
            return [data]
        group = _groups[dist.group.WORLD]
        sizes = [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in range(self.size)]
        work = dist.all_gather(sizes, torch.tensor([len(data)], device="cpu"), group, async_op=True)
        if timeout is None:
            work.wait()
        else:
            try:
                work.wait(timedelta(seconds=min(timeout, _LONGEST_WAIT)))
            except RuntimeError as error:
                raise TimeoutError(str(error)) from error
        message = torch.frombuffer(bytearray(data.ljust(max(map(int, sizes)))), dtype=torch.uint8)
        padded = [torch.empty_like(message) for _ in range(self.size)]
        dist.all_gather(padded, message, group)
        return [received[: int(size)].numpy().tobytes() for received, size in zip(padded, sizes, strict=True)]
