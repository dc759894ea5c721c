"""Sees what a job logs of the norm that its clip returned, with no collective."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from clipcheck.torch_private import local

_READERS = ((Tensor, "item"), (Tensor, "tolist"), (Tensor, "__float__"), (DTensor, "full_tensor"))


class LoggedNorms:
    """Sees the job turn a Partial norm, or its local tensor, into a Python number. That can be the rank's own term.

    A job that calls `full_tensor()` first is right, so the returned value alone shows no fault.
    """

    def __init__(self) -> None:
        self._watched: list[tuple[Tensor, Callable[[float], None]]] = []
        self._originals: list[tuple[type, str, Any]] = []

    def watch(self, norm: DTensor, note: Callable[[float], None]) -> None:
        """Call `note` with the number that the job first reads off this tensor, unless it reduces the tensor first."""
        self._watched.append((local(norm), note))
        for owner, name in _READERS if not self._originals else ():
            self._originals.append((owner, name, vars(owner).get(name)))
            setattr(owner, name, self._reader(getattr(owner, name)))

    def _reader(self, read: Callable[..., Any]) -> Callable[..., Any]:
        def watched(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            result = read(tensor, *args, **kwargs)
            if type(tensor) in (Tensor, DTensor) and not torch.compiler.is_compiling():
                for entry in [entry for entry in self._watched if _is_view(local(tensor), entry[0])]:
                    self._watched = [other for other in self._watched if other is not entry]
                    if isinstance(result, float):
                        entry[1](result)
            return result

        return watched

    def stop(self) -> None:
        """Forget the norms, and leave the classes as they were."""
        self._watched = []
        while self._originals:
            owner, name, original = self._originals.pop()
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def _is_view(tensor: Tensor, of: Tensor) -> bool:
    with contextlib.suppress(RuntimeError):  # it has no storage, as inside vmap
        return tensor.data_ptr() == of.data_ptr()
    return False
