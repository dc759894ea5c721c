"""Finds and replaces the data in a batch, however it is nested."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SCALARS = (bool, int, float, str)


def is_data(value: Any) -> bool:
    """Return whether a value is a plain tensor or an array, which no gradient flows into."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    is_plain = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
    return is_plain and not (value.requires_grad or value.is_meta)


def _is_plain(value: Any) -> bool:
    """A list of numbers or of texts is one leaf, with an entry for each sample."""
    if type(value) in (list, tuple):
        return bool(value) and all(type(item) in _SCALARS for item in value)
    return type(value) in _SCALARS


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return ()


def _with_children(value: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        items = [changed.get(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    result = copy.copy(value)
    for key, child in changed.items():
        if isinstance(value, Mapping | list):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result


def map_leaves(function: Callable[[str, Any], Any], tree: Any, with_plain: bool, path: str = "") -> Any:
    """Return the tree with `function(path, leaf)` for each leaf. Where nothing changes, it is the very same object.

    Leaves are tensors and arrays of one or more dims. `with_plain` adds numbers, texts, and lists of those.
    """
    if is_data(tree):
        return function(path, tree) if tree.ndim or with_plain else tree
    if with_plain and _is_plain(tree):
        return function(path, tree)
    changed = {}
    for key, child in _children(tree):
        if (mapped := map_leaves(function, child, with_plain, f"{path}[{key}]")) is not child:
            changed[key] = mapped
    return _with_children(tree, changed) if changed else tree


def activations(tree: Any) -> Iterator[Tensor]:
    """Yield the tensors in a tree that autograd has a graph for."""
    if isinstance(tree, Tensor) and tree.grad_fn is not None:
        yield tree
    for _, child in _children(tree):
        yield from activations(child)


def to_numpy(values: Tensor | np.ndarray) -> np.ndarray:
    """Return the values on the host. NumPy lacks bf16, so floats of under 32 bits become fp32."""
    if isinstance(values, np.ndarray):
        return values
    is_narrow = values.is_floating_point() and values.dtype.itemsize < 4
    return values.detach().to("cpu", torch.float32 if is_narrow else values.dtype).numpy()


def like(leaf: Any, values: np.ndarray) -> Any:
    """Return the values in the kind, dtype and device of the leaf that they replace, and with as many dims."""
    if values.ndim != leaf.ndim:
        values = values.reshape(-1, *leaf.shape[1:])
    if isinstance(leaf, np.ndarray):
        return values.astype(leaf.dtype)
    return torch.from_numpy(np.array(values)).to(leaf.device, leaf.dtype)
