"""Keeps a job's weights and buffers step by step, or gives a reference those of the job that it follows."""

import functools
import itertools
import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from clipcheck import torch_private
from clipcheck.aligning.rank import trees
from clipcheck.aligning.records import (
    Array,
    KeptBuffers,
    KeptPiece,
    KeptWeights,
    OtherState,
    digest_of,
    store,
    store_array,
)
from clipcheck.capture.holders import Holder
from clipcheck.capture.names import unwrapped_name
from clipcheck.capture.parameters import Parameters
from clipcheck.capture.tensors import own_rank
from clipcheck.core.pieces import Piece, join_pieces
from clipcheck.recording.rank import initial_weights

_BYTES = 4
_SPARE_BYTES = 1 << 20


class NoRoom(Exception):
    """The disk cannot hold the weights that aligning needs."""


def check_room(parameters: Parameters, folder: Path, steps: int) -> None:
    """Raise `NoRoom` unless the disk holds this model once for the reference, and a job's for that many steps."""
    sizes: dict[str, int] = {}
    for holder in parameters:
        copies = 1 + (steps if holder.tensor.requires_grad or holder.is_master else 1)
        for piece in holder.pieces:
            sizes[piece.name] = copies * math.prod(piece.shape) * max(_BYTES, holder.tensor.element_size())
    needed, free = sum(sizes.values()) + _SPARE_BYTES, shutil.disk_usage(folder).free
    if needed > free:
        raise NoRoom(f"they need {needed / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free")


def keep(holders: Iterable[Holder], step: int, folder: Path) -> KeptWeights:
    """Write this rank's pieces of some weights."""
    pieces = []
    for holder in holders:
        for piece, values in holder.weights():
            dtype = "<f8" if values.dtype == torch.float64 else "<f4"
            stored = store(folder, values.shape, dtype, functools.partial(initial_weights.on_host, values))
            pieces.append(KeptPiece(piece, stored, holder.is_master))
    return KeptWeights(step, pieces)


def load(holders: Iterable[Holder], kept: dict[tuple[int, str], list[KeptPiece]]) -> None:
    """Give each holder its part of the weights that were kept for it."""

    def whole_of(piece: Piece) -> np.ndarray | None:
        pieces = kept.get((own_rank(), piece.name))
        return join_pieces([(part.piece, part.values.read()) for part in pieces]) if pieces else None

    initial_weights.load(holders, whole_of)


def reshard(module: nn.Module) -> None:
    """Make FSDP drop the weights that it has gathered ahead of time, so that it gathers the loaded ones."""
    for inner in nn.Module.modules(module):
        if isinstance(inner, FSDPModule):
            inner.reshard()


def _buffers(models: Iterable[nn.Module]) -> Iterator[tuple[str, Tensor, bool]]:
    """Yield the name and this rank's values of each buffer, and whether a checkpoint would hold it."""
    for model in models:
        for prefix, module in nn.Module.named_modules(model):
            for name, buffer in nn.Module.named_buffers(module, recurse=False):
                if trees.is_data(values := torch_private.local(buffer).detach()):
                    path = unwrapped_name(f"{prefix}.{name}".removeprefix("."))
                    yield path, values, torch_private.is_persistent(module, name)


def keep_buffers(parameters: Parameters, step: int, folder: Path) -> KeptBuffers:
    """Write this rank's persistent buffers."""
    kept = {}
    for name, values, is_persistent in _buffers(parameters.trained_models):
        if is_persistent:
            kept[name] = store_array(folder, trees.to_numpy(values))
    return KeptBuffers(step, kept)


def load_buffers(parameters: Parameters, kept: dict[str, Array]) -> None:
    """Give the models the buffers that were kept for them."""
    for name, values, _ in _buffers(parameters.trained_models):
        if name in kept and kept[name].shape == values.shape:
            values.data.copy_(trees.like(values, kept[name].read()))


def _state(named: Iterable[tuple[str, Tensor]]) -> OtherState:
    digests = {}
    for name, values in named:
        digests[name, tuple(values.shape)] = digest_of([trees.to_numpy(values)])
    return OtherState(digests)


def state_of_buffers(parameters: Parameters) -> OtherState:
    """Return the digest of every buffer."""
    return _state((name, values) for name, values, _ in _buffers(parameters.trained_models))


def state_of_other_models(parameters: Parameters, called: Iterable[nn.Module]) -> OtherState:
    """Return the digests of the weights that are called, and belong to no trained model, as a teacher's do."""
    named = []
    for name, weight in itertools.chain.from_iterable(map(nn.Module.named_parameters, called)):
        if not parameters.of([weight]) and trees.is_data(weight.data):
            named.append((unwrapped_name(name), weight.data))
    return _state(named)
