"""Hooks into the loaders that a job takes its batches from."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from clipcheck import torch_private
from clipcheck.core.wrapping import wrap_on_import

Exchange = Callable[[Any, Any, Any], Any]
"""Takes the dataset, the iterator, and its next batch or None at its end. Returns the batch that the job is to get."""

_OTHER_LOADERS = (("torchtitan.components.data.loader", "GrainDataLoader.__iter__"),)
"""These are not built on torch's DataLoader."""


def _next_batch(exchange: Exchange, dataset: Any, fetch: Callable[[Any], Any], iterator: Any) -> Any:
    if torch.utils.data.get_worker_info() is not None:
        return fetch(iterator)
    try:
        batch = fetch(iterator)
    except StopIteration:
        exchange(dataset, iterator, None)
        raise
    return exchange(dataset, iterator, batch)


class _WatchedIterator:
    def __init__(self, exchange: Exchange, loader: Any, iterator: Iterator[Any]) -> None:
        self._exchange, self._loader, self._iterator = exchange, loader, iterator

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return _next_batch(self._exchange, self._loader, lambda _: next(self._iterator), self)


def watch(exchange: Exchange) -> None:
    """Have every batch go through `exchange`."""

    def next_of_torch(fetch: Callable[[Any], Any], iterator: Any) -> Any:
        return _next_batch(exchange, torch_private.dataset_of(iterator), fetch, iterator)

    torch_private.wrap_loader_next(next_of_torch)
    for module, name in _OTHER_LOADERS:
        wrap_on_import(module, name, lambda iterate, loader: _WatchedIterator(exchange, loader, iterate(loader)))
