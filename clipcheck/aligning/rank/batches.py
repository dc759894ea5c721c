"""Keeps or replaces a job's data: as a DataLoader yields it, and as it enters the model and the loss."""

import collections
import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from clipcheck import torch_private
from clipcheck.aligning.rank import trees
from clipcheck.aligning.records import CALL, MODEL, Array, Event, Instructions, SeenBatch, Trained, store_array
from clipcheck.capture.tensors import own_rank

_MOST_BATCHES_AHEAD, _MOST_BYTES_AHEAD = 1024, 1 << 30
"""A pass over a DataLoader that yields more than this without training is an evaluation, and is kept no further."""


class _LossInputs(TorchFunctionMode):
    """Sees the data that joins the graph outside the model, such as labels and masks."""

    def __init__(self, exchange: Callable[[str, Any], Any]) -> None:
        super().__init__()
        self._exchange = exchange

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        function = torch_private.without_the_jobs_wrapper(function)
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        given = [*args, *kwargs.values()]
        name = getattr(function, "__name__", "")
        if any(map(_is_activation, given)) and any(map(_holds_data, given)) and "backward" not in name:
            args, kwargs = self._exchange(name, (args, kwargs))
        return function(*args, **kwargs)


def _is_activation(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None and value.ndim > 0


def _holds_data(value: Any) -> bool:
    """An index is a tuple of tensors."""
    return any(trees.is_data(item) and item.ndim for item in (value if type(value) is tuple else [value]))


class Batches:
    """The methods that take data return what the job is to use in its place."""

    def __init__(
        self, instructions: Instructions, log: Callable[[Event], None], step_ahead: Callable[[], int | None]
    ) -> None:
        self._instructions, self._log, self._step_ahead = instructions, log, step_ahead
        self._counts: collections.Counter[str] = collections.Counter()
        self._datasets: list[Any] = []
        self._passes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._bytes_ahead: dict[int, list[int]] = {}
        """The size of each batch that each pass has yielded since the model last trained."""
        self._last_call = 0
        self.backwards = 0
        self.is_accumulating = False
        """Whether a backward pass is under way that adds to the gradients."""

    def from_loader(self, dataset: Any, iterator: Any, batch: Any) -> Any:
        """A loader's iterator has yielded a batch or, if that is None, has no more."""
        is_end = batch is None
        if not any(dataset is known for known in self._datasets):
            self._datasets.append(dataset)
        source = f"loader {next(number for number, known in enumerate(self._datasets) if known is dataset)}"
        number = self._passes.setdefault(iterator, self._counts.total())
        if is_end:
            del self._passes[iterator]  # persistent workers go on with the same iterator
        sizes = self._bytes_ahead.setdefault(number, [])
        keeps = len(sizes) < _MOST_BATCHES_AHEAD and sum(sizes) < _MOST_BYTES_AHEAD
        sizes.append(sum(leaf.nbytes for leaf in torch_private.tree_leaves(batch) if trees.is_data(leaf)))
        return self._exchange(source, batch, keeps, owner=number, is_end=is_end)

    def into_model(self, module: nn.Module, arguments: tuple[tuple, dict[str, Any]]) -> Any:
        """An outermost module is about to train on these arguments."""
        self._bytes_ahead.clear()
        self._last_call = self._counts[MODEL]
        return self._exchange(MODEL, arguments, place=CALL, owner=id(module))

    def out_of_model(self, output: Any) -> None:
        """That module has returned."""

        def note(index: int, _: Any) -> None:
            if self.is_accumulating:
                self._log(Trained(index))

        for tensor in trees.activations(output) if self._instructions.store else ():
            tensor.grad_fn.register_prehook(functools.partial(note, self._last_call))  # type: ignore[union-attr]

    def into_loss(self, function: str, arguments: tuple[tuple, dict[str, Any]]) -> Any:
        """A function is about to combine the model's output with data."""
        return self._exchange(MODEL, arguments, place=function)

    def _exchange(self, source: str, tree: Any, keeps: bool = True, **fields: Any) -> Any:
        index, with_plain = self._counts[source], source != MODEL
        self._counts[source] += 1
        if self._instructions.store and (step := self._step_ahead()) is not None:
            leaves: dict[str, Any] = {}
            if keeps:
                trees.map_leaves(functools.partial(self._keep, leaves), tree, with_plain)
            self._log(SeenBatch(source, index, step, leaves if keeps else None, backwards=self.backwards, **fields))
        fed = self._instructions.feed.get((own_rank(), source, index))
        return trees.map_leaves(functools.partial(_replace, fed), tree, with_plain) if fed else tree

    def _keep(self, leaves: dict[str, Any], path: str, leaf: Any) -> Any:
        folder = Path(self._instructions.store)
        leaves[path] = store_array(folder, trees.to_numpy(leaf)) if trees.is_data(leaf) else leaf
        return leaf


def _replace(fed: dict[str, Any], path: str, leaf: Any) -> Any:
    value = fed.get(path, leaf)
    return trees.like(leaf, value.read()) if isinstance(value, Array) else value


class LossWatch:
    """Watches torch's functions only between a model's return and what comes next, so compiled models never meet it."""

    def __init__(self, exchange: Callable[[str, Any], Any]) -> None:
        self._mode = _LossInputs(exchange)
        self._is_on = False

    def switch(self, is_on: bool) -> None:
        """Start or stop watching."""
        if is_on != self._is_on:
            self._is_on = is_on
            torch_private.place_function_mode(self._mode, is_on)
