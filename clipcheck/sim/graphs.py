"""Stands in for CUDA graphs. A replay repeats the captured operators on the same memory, and runs no other Python."""

from typing import Any

import torch

from clipcheck import torch_private
from clipcheck.sim.capturing import Capture, refuse


class CUDAGraph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._capture = Capture()

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        """Keep all the work that follows."""
        refuse("a second capture")
        Capture.current = self._capture = Capture()

    def capture_end(self) -> None:
        """Leave the memory as the capture found it."""
        with torch_private.without_torch_function(), torch_private.below_autograd():
            self._capture.end()

    def replay(self) -> None:
        """Do the work."""
        refuse("a replay")
        with torch_private.without_torch_function(), torch_private.without_autocast(), torch_private.below_autograd():
            for work in self._capture.work:
                work()

    def reset(self) -> None:
        """Forget the work."""
        self._capture = Capture()

    def pool(self) -> tuple[int, int]:
        """Return the handle of the only pool."""
        return 0, 1

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        return None

    instantiate = register_generator_state = enable_debug_mode = _ignore


class _Capturing:
    """Stands in for `torch.cuda.graph`."""

    def __init__(self, cuda_graph: CUDAGraph, *args: Any, **kwargs: Any) -> None:
        self.cuda_graph = cuda_graph

    def __enter__(self) -> None:
        self.cuda_graph.capture_begin()

    def __exit__(self, *_: Any) -> None:
        self.cuda_graph.capture_end()


def install() -> None:
    """Put the stand-ins in the place of torch's own."""
    for module in (torch.cuda, torch.cuda.graphs):
        vars(module).update(
            CUDAGraph=CUDAGraph,
            graph=_Capturing,
            graph_pool_handle=lambda: (0, 1),
            is_current_stream_capturing=lambda: Capture.current is not None,
        )
    vars(torch.cuda).update(synchronize=lambda device=None: refuse("torch.cuda.synchronize"))
