"""Keeps the work that is issued while a CUDA graph is captured, and refuses what a capture refuses.

A real capture runs nothing. Here each operator runs, since only that gives the shapes of its results, and the memory
that existed before is put back at the end.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from clipcheck import torch_private


def tensors_in(*trees: Any) -> list[Tensor]:
    """Return the tensors in some arguments or results."""
    return [leaf for leaf in torch_private.tree_leaves(trees) if isinstance(leaf, Tensor)]


def refuse(what: str) -> None:
    """Raise CUDA's error if a graph is being captured."""
    if Capture.current is not None:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")


def _memory(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Capture:
    """The work of one graph."""

    current: ClassVar["Capture | None"] = None

    def __init__(self) -> None:
        self.work: list[Callable[[], object]] = []
        self._earlier: dict[int, tuple[Tensor, Tensor | None]] = {}
        """By address: a storage's bytes, and what they were before the capture unless it has made them."""

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Return a context for what one operator does inside."""
        Capture.current = None
        try:
            yield
        finally:
            Capture.current = self

    def keep(self, tensors: list[Tensor], are_new: bool = False) -> None:
        """Note the memory that an operator is about to use, or has just made."""
        for tensor in tensors:
            if tensor.numel() and not tensor.is_meta and tensor.untyped_storage().data_ptr() not in self._earlier:
                memory = _memory(tensor)
                self._earlier[memory.data_ptr()] = memory, None if are_new else memory.clone()

    def end(self) -> None:
        """Undo what the operators did."""
        Capture.current = None
        for memory, earlier in self._earlier.values():
            if earlier is not None:
                memory.copy_(earlier)
        self._earlier = {}
