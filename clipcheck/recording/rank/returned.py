"""Reads the norm that a clip returned, and sees what the job logs of it, with no collective."""

import contextlib
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from clipcheck.capture.tensors import part_of
from clipcheck.torch_private import local

_READERS = ((Tensor, "item"), (Tensor, "tolist"), (Tensor, "__float__"), (DTensor, "full_tensor"))


class Norm(NamedTuple):
    """This rank's value of a norm. If that is a term of a Partial DTensor, the terms are joined afterwards."""

    value: float | None = None
    reduction: str = ""
    team: int | None = None


def as_number(value: Any) -> float | None:
    """Return this rank's value of a number or of a tensor with one element, and None for anything else."""
    if isinstance(value, Tensor):
        return float(local(value).detach()) if local(value).numel() == 1 else None
    if isinstance(value, str) or (isinstance(value, numbers.Real) and not isinstance(value, bool)):
        return float(value)
    return None


def read_norm(value: Any) -> Norm:
    """Return what a clip returned."""
    number = None if isinstance(value, str) else as_number(value)
    if not isinstance(value, DTensor) or number is None:
        return Norm(number)
    partials = [each for each in value.placements if isinstance(each, Partial)]
    team = part_of(value).team
    if len(team) == 1:
        return Norm(number)
    reductions = {"norm" if hasattr(each, "norm_type") else each.reduce_op for each in partials}
    return Norm(number, reductions.pop(), min(team)) if len(reductions) == 1 else Norm()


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
                for entry in [each for each in self._watched if _is_view(local(tensor), each[0])]:
                    self._watched = [each for each in self._watched if each is not entry]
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
