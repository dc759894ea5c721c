"""Reads the norm that a clip returned, and sees what the job logs of it, with no collective."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from clipcheck.capture.tensors import part_of
from clipcheck.torch_private import local

_READERS = ("item", "tolist", "__float__")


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
    """Sees the job turn a Partial norm into a Python number, which gives each rank its own term.

    A job that calls `full_tensor()` first is right, so the returned value alone shows no fault.
    """

    def __init__(self) -> None:
        self._watched: list[tuple[Tensor, Callable[[float], None]]] = []
        self._replaced: list[str] = []

    def watch(self, norm: DTensor, note: Callable[[float], None]) -> None:
        """Call `note` with the number that the job first reads off this tensor."""
        self._watched.append((local(norm), note))
        for name in (name for name in _READERS if name not in vars(DTensor)):
            setattr(DTensor, name, self._reader(getattr(Tensor, name)))
            self._replaced.append(name)

    def _reader(self, read: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        def watched(tensor: Tensor) -> Any:
            result = read(tensor)
            if isinstance(result, float) and any(each.is_partial() for each in getattr(tensor, "placements", ())):
                for entry in [each for each in self._watched if each[0].data_ptr() == local(tensor).data_ptr()]:
                    self._watched = [each for each in self._watched if each is not entry]
                    entry[1](result)
            return result

        return watched

    def stop(self) -> None:
        """Forget the norms, and leave DTensor as it was."""
        self._watched = []
        while self._replaced:
            delattr(DTensor, self._replaced.pop())
