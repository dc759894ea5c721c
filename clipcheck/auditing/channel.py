"""How the ranks of an audit tell each other what they saw: JSON, on a gloo group that the job does not use."""

import json
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from clipcheck.core.errors import InputError

_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""One for each default group, so that a job of many audits makes only one."""


class Channel:
    """Works without a process group too, as one rank."""

    def __init__(self) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if self.size > 1 and dist.get_backend() == "fake":
            raise InputError(
                'clipcheck.audit: the default process group is "fake", so the other ranks do not exist. '
                "Audit a job that has real ranks."
            )
        if self.size > 1 and dist.group.WORLD not in _groups:
            _groups[dist.group.WORLD] = dist.new_group(backend="gloo")

    def gather(self, value: Any, patience: float | None = None) -> list[Any]:
        """Each rank's value. Raises TimeoutError if the others have not all come within `patience` seconds."""
        data = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(data)]
        group = _groups[dist.group.WORLD]
        sizes = [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in range(self.size)]
        work = dist.all_gather(sizes, torch.tensor([len(data)], device="cpu"), group, async_op=True)
        try:
            work.wait(*([timedelta(seconds=patience)] if patience else []))
        except RuntimeError as error:
            raise TimeoutError(str(error)) from error
        own = torch.frombuffer(bytearray(data.ljust(max(map(int, sizes)))), dtype=torch.uint8)
        texts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(texts, own, group)
        return [json.loads(text.numpy().tobytes()) for text in texts]
