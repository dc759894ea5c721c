"""Keeps whatever a clip could remember between calls, and puts it back in place.

That is all that can be reached from the clip: attributes, items, closures, defaults, and the globals that its code
names. The search does not enter what holds no state of a clip, such as a data loader or torch's own modules, nor
what another thread may change meanwhile, such as a queue or a logger.
"""

import functools
import io
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from clipcheck.auditing.saved import SavedTensor, save
from clipcheck.capture.tensors import is_dense
from clipcheck.torch_private import local

_MOST_OBJECTS = 500_000
"""The nearest are taken first. Only a data set that is held as plain lists has more."""
_ATOMS = (str, bytes, int, float, complex, type(None), np.generic)
_SHARED = (threading.Thread, threading.Event, threading.Condition, type(threading.Lock()), type(threading.RLock()))
_NOT_ENTERED = (DataLoader, Dataset, Sampler, io.IOBase, np.memmap)
_OPEN_TO_USERS = (nn.Module, torch.optim.Optimizer, types.SimpleNamespace)
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "clipcheck"}
_MISSING = object()


def _is_of_a_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _names_in(code: types.CodeType) -> set[str]:
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*inner)


def _restore_values(container: dict, held: dict) -> None:
    for key, value in held.items():
        if container.get(key, _MISSING) is not value:
            container[key] = value


def _restore_items(container: dict, held: dict) -> None:
    for key in container.keys() - held.keys():
        del container[key]
    _restore_values(container, held)


def _restore_members(container: Any, held: Any) -> None:
    if list(map(id, container)) != list(map(id, held)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(held)


def _restore_attribute(owner: Any, name: str, value: Any, read: Callable[[Any], Any]) -> None:
    if read(owner) is not value:
        setter = type if isinstance(owner, type) else object
        if value is _MISSING:
            setter.__delattr__(owner, name)
        else:
            setter.__setattr__(owner, name, value)


def _restore_array(array: np.ndarray, held: np.ndarray) -> None:
    if array.shape == held.shape:
        np.copyto(array, held)


def _has_memory(tensor: Tensor) -> bool:
    """FSDP frees the storage of a tensor and keeps its shape. To read one then would crash the job."""
    values = local(tensor)
    is_plain = type(values) is Tensor or isinstance(values, nn.Parameter)
    if not is_plain or not is_dense(tensor) or not values.numel():
        return False
    last = values.storage_offset() + sum(
        (size - 1) * step for size, step in zip(values.shape, values.stride(), strict=True)
    )
    return (last + 1) * values.element_size() <= values.untyped_storage().nbytes()


def _storage_of(tensor: Tensor) -> int:
    return local(tensor).untyped_storage().data_ptr()


def _contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class SavedState:
    """The state that can be reached from some objects. `kept_elsewhere` are tensors that the caller puts back."""

    def __init__(self, roots: Iterable[object], kept_elsewhere: Iterable[Tensor] = ()) -> None:
        pending = deque(roots)
        functions = [getattr(root, "func", root) for root in pending]
        self._roots = {id(owner) for root in functions for owner in (root, getattr(root, "__self__", None))}
        self._undo: list[Callable[[], object]] = []
        self._reached_tensors: list[Tensor] = []
        self._other_storages = {_storage_of(tensor) for tensor in kept_elsewhere if _has_memory(tensor)}
        seen: dict[int, object] = {}
        while pending and len(seen) < _MOST_OBJECTS:
            value = pending.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                pending.extend(inner for inner in self._save(value) if not issubclass(type(inner), _ATOMS))
        self._tensors: list[SavedTensor] = save(self._reached_tensors)

    def restore(self) -> None:
        """Put everything back in place, so that other references to it see the same."""
        for undo in self._undo:
            undo()
        for tensor in self._tensors:
            tensor.reattach()
            # One that has not changed is not written, since its memory may be read-only.
            if _has_memory(tensor.memory) and not tensor.is_intact():
                tensor.write_back()

    def _save(self, value: Any) -> Iterator[Any]:
        """Note how to put one object back, and yield those that it refers to."""
        kind = type(value)
        if issubclass(kind, _NOT_ENTERED):
            return
        if issubclass(kind, Tensor):
            self._save_tensor(value)
        elif issubclass(kind, np.ndarray):
            if value.flags.writeable:
                self._undo.append(functools.partial(_restore_array, value, value.copy()))
        elif issubclass(kind, torch.Generator):
            self._undo.append(functools.partial(value.set_state, value.get_state()))
        elif issubclass(kind, np.random.Generator):
            self._undo.append(functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif kind is random.Random:
            self._undo.append(functools.partial(value.setstate, value.getstate()))
        elif kind is types.MethodType:
            yield from (value.__self__, value.__func__)
        elif issubclass(kind, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif kind is types.FunctionType:
            yield from self._save_function(value)
        elif issubclass(kind, type):
            yield from self._save_class(value)
        elif not issubclass(kind, types.ModuleType):
            yield from self._save_items(value)
            yield from self._save_attributes(value)

    def _save_tensor(self, tensor: Tensor) -> None:
        """The weights of other models, such as a teacher, are no state of a clip."""
        if not _has_memory(tensor) or tensor.is_inference() or _storage_of(tensor) in self._other_storages:
            return
        is_a_weight = isinstance(tensor, nn.Parameter) and tensor.ndim > 1
        is_expanded = 0 in local(tensor).stride() and tensor.numel() > 1
        if not is_a_weight and not is_expanded:
            self._reached_tensors.append(tensor)

    def _save_items(self, value: Any) -> Iterator[Any]:
        if isinstance(value, dict):
            held = dict(dict.items(value))
            self._undo.append(functools.partial(_restore_items, value, held))
            yield from held.values()
        elif isinstance(value, list | deque | set):
            self._undo.append(functools.partial(_restore_members, value, list(value)))
            yield from value
        elif isinstance(value, tuple | frozenset):
            yield from value

    def _save_attributes(self, owner: Any) -> Iterator[Any]:
        kind, is_root = type(owner), id(owner) in self._roots
        if _is_of_a_library(kind.__module__) and not is_root and not issubclass(kind, _OPEN_TO_USERS):
            return
        if issubclass(kind, torch.amp.GradScaler) and not is_root:  # the audit watches those, and saves each itself
            return
        attributes = getattr(owner, "__dict__", {})
        is_a_model = issubclass(kind, _OPEN_TO_USERS)
        if not is_root and not is_a_model and any(issubclass(type(value), _SHARED) for value in attributes.values()):
            return
        self._undo.append(functools.partial(_restore_items, attributes, dict(attributes)))
        for name, value in attributes.items():
            is_as_large_as_the_model = name == "state" and isinstance(owner, torch.optim.Optimizer) and not is_root
            if not is_as_large_as_the_model:
                yield value
        for base in kind.__mro__:
            for name, slot in vars(base).items():
                if isinstance(slot, types.MemberDescriptorType) and "__slots__" in vars(base):
                    yield self._save_attribute(owner, name, lambda thing, name=name: getattr(thing, name, _MISSING))
        yield kind

    def _save_attribute(self, owner: Any, name: str, read: Callable[..., Any]) -> Any:
        value = read(owner)
        self._undo.append(functools.partial(_restore_attribute, owner, name, value, read))
        return value

    def _save_class(self, kind: type) -> Iterator[Any]:
        if _is_of_a_library(kind.__module__):
            return
        for name in [name for name in vars(kind) if name == "__call__" or not name.startswith("__")]:
            value = self._save_attribute(kind, name, lambda owner, name=name: vars(owner).get(name, _MISSING))
            yield value.__func__ if isinstance(value, staticmethod | classmethod) else value
        yield from kind.__bases__

    def _save_function(self, function: types.FunctionType) -> Iterator[Any]:
        """A decorator such as `torch.no_grad` keeps the user's function in its closure."""
        yield from (vars(function), function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            yield self._save_attribute(cell, "cell_contents", _contents_of)
        if _is_of_a_library(function.__globals__.get("__name__")):
            return
        names = _names_in(function.__code__)
        modules = [value for name in names if isinstance(value := function.__globals__.get(name), types.ModuleType)]
        of_modules = [vars(module) for module in modules if not _is_of_a_library(module.__name__)]
        for variables in (function.__globals__, *of_modules):
            held = {name: variables[name] for name in names if name in variables and not name.startswith("__")}
            self._undo.append(functools.partial(_restore_values, variables, held))
            yield from held.values()
