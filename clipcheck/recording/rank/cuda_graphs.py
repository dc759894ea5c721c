"""Learns what each CUDA graph holds as it is captured, since a replay runs no Python."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from clipcheck.core.wrapping import Function, wrap


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured. Reading a tensor would break that."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class GraphWatcher:
    """Tells the recorder of each replay of a graph that holds backward passes or updates."""

    def __init__(self, tell: Callable[..., Any]) -> None:
        self._tell = tell
        self._contents: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self._captured: list[Any] = []

    def install(self) -> None:
        """Hook into torch's graphs."""
        wrap(torch.cuda, "CUDAGraph.capture_begin", self._capture_begin)
        wrap(torch.cuda, "CUDAGraph.replay", self._replay)

    def note(self, event: str, details: tuple[Any, ...]) -> None:
        """Keep an event that fell into a capture: None for a backward pass, and for an update its optimizer."""
        if event == "before_backward" and details[1]:
            self._captured.append(None)
        elif event == "after_update":
            self._captured.append(weakref.ref(details[0]))

    def _capture_begin(self, begin: Function, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._tell("before_capture")
        self._contents[graph] = self._captured = []
        return begin(graph, *args, **kwargs)

    def _replay(self, replay: Function, graph: Any, /) -> Any:
        contents = self._contents.get(graph)
        if not contents:
            return replay(graph)
        optimizers = [optimizer() for optimizer in contents if optimizer is not None]
        self._tell("before_replay", contents.count(None))
        result = replay(graph)
        self._tell("after_replay", optimizers)
        return result
