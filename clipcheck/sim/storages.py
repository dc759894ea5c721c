"""The simulated device's memory, as FSDP, `torch.save`, `torch.load` and `Module.to_empty` handle it."""

import functools
from typing import Any

import torch

from clipcheck import torch_private
from clipcheck.core.rank_states import NotSimulated
from clipcheck.sim.device import NAME

_BEFORE_TORCHS_OWN = 1
"""The priority of the device among those that `torch.load` knows."""


def _let_storages_be_freed() -> None:
    """FSDP resizes storages to nothing and back. Borrowed memory cannot be resized, so only its size changes."""
    storage: Any = torch.UntypedStorage
    real_resize, real_size = storage.resize_, storage.nbytes

    def resize(self: Any, size: int) -> Any:
        if self.device.type != NAME:
            return real_resize(self, size)
        if size > real_size(self):
            raise NotSimulated("a GPU storage cannot grow past its first size")
        self.simulated_size = size
        return self

    storage.resize_ = resize
    storage.nbytes = storage.size = lambda self: getattr(self, "simulated_size", real_size(self))


def _let_storages_be_made() -> None:
    """The device has no allocator, so a storage is taken from a new tensor."""
    storage: Any = torch.UntypedStorage
    real_new = storage.__new__

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=NAME).untyped_storage()
        return real_new(cls, *args, **kwargs)

    storage.__new__ = new


def _tag(storage: Any) -> str | None:
    """A checkpoint names CUDA, so that it opens without the simulator."""
    return "cuda:0" if storage.device.type == NAME else None


def _restore(storage: Any, location: str) -> Any:
    return torch.UntypedStorage(storage.nbytes(), device=NAME).copy_(storage) if location.startswith("cuda") else None


def _poison_uninitialised_weights() -> None:
    """`to_empty` leaves whatever the memory held. Here that is NaN, so a weight that is never initialised shows."""
    module: Any = torch.nn.Module
    to_empty = module.to_empty

    @functools.wraps(to_empty)
    def poisoning(self: torch.nn.Module, *, device: Any, recurse: bool = True) -> torch.nn.Module:
        result = to_empty(self, device=device, recurse=recurse)
        for parameter in self.parameters(recurse):
            if parameter.device.type == NAME and parameter.is_floating_point():
                torch_private.local(parameter).data.fill_(torch.nan)
        return result

    module.to_empty = poisoning


def install() -> None:
    """Make the device's storages behave as a GPU's."""
    _let_storages_be_freed()
    _let_storages_be_made()
    torch.serialization.register_package(_BEFORE_TORCHS_OWN, _tag, _restore)
    _poison_uninitialised_weights()
