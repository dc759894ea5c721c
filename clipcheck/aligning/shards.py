"""Infers where a job's plain shards lie, and writes that as the declarations that a user would have given.

The shapes give the dim and the number of shards. The ranks that hold equal weights or gradients give the axis. Where
both runs draw the same weights, the reference's confirm each position, and show tensors that are fused.
"""

import glob
import json
import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from clipcheck.aligning.weights import Kept, pieces_of
from clipcheck.core.declarations import Declarations, DeclaredShard
from clipcheck.core.floats import FORMATS
from clipcheck.core.pieces import join_pieces
from clipcheck.judge.joining.model import JobModel, JobParam
from clipcheck.judge.joining.tensors import MeshTensor

_MOST_FUSED = 4
_UNKNOWN_AXIS = "?"


@dataclass(frozen=True)
class Axis:
    """An axis along which the ranks are numbered."""

    stride: int
    size: int

    def index(self, rank: int) -> int:
        """Return a rank's place along it."""
        return rank // self.stride % self.size


@dataclass
class _Split:
    """One parameter that the job holds in plain shards."""

    param: JobParam
    shape: tuple[int, ...]
    tensors: dict[int, MeshTensor]
    """By rank."""
    dim: int | None = None
    count: int = 0
    fused: int | None = None
    """How many tensors lie side by side, if the reference's weights show that."""

    @property
    def name(self) -> str:
        return self.param.parts[0].first.piece.name

    def lengths(self) -> dict[int, int]:
        assert self.dim is not None
        return {rank: tensor.piece.shape[self.dim] for rank, tensor in self.tensors.items()}


class Inferred(NamedTuple):
    """What is known of a job's plain shards."""

    declarations: Declarations
    unknown: list[str]
    """The names for which no answer fits, or more than one."""
    guessed: list[str]
    """The names whose positions only the gradients can confirm."""


def infer(
    model: JobModel, reference: JobModel, kept: Kept, theirs: Kept, batch_of: Sequence[Hashable]
) -> Inferred | None:
    """Return where the plain shards lie, or None if the job has none.

    Args:
        model: The job's model, under the reference's names.
        reference: The reference's.
        kept: The job's initial weights.
        theirs: The reference's.
        batch_of: For each rank, a key that is equal for ranks which share their batches.
    """
    splits = []
    for param in model.params:
        if param.is_shard and param.counterpart is not None:
            tensors = {rank: tensor for part in param.parts for tensor in part.tensors for rank in tensor.ranks}
            splits.append(_with_dim(_Split(param, reference.params[param.counterpart].shape, tensors)))
    if not splits:
        return None
    axes: dict[int, Axis] = {}
    for count in sorted({split.count for split in splits} - {0}):
        alike = [split for split in splits if split.count == count]
        if len(fitting := _fitting_axes(alike, len(model.ranks), batch_of)) == 1:
            axes[count] = fitting[0]
    mesh, names = _name_axes(list(axes.values()), model, batch_of)
    unknown, guessed = [], []
    for split in splits:
        if axes.get(split.count) not in names or not _confirm(split, axes[split.count], reference, kept, theirs):
            unknown.append(split.name)
    shards = []
    for split in splits:
        fused = split.fused or _fused_like_its_weight(split, splits)
        if fused is None:
            guessed.append(split.name)
        axis = names[axes[split.count]] if axes.get(split.count) in names else _UNKNOWN_AXIS
        is_even = split.dim is None or len(set(split.lengths().values())) == 1
        length = None if is_even else split.shape[split.dim or 0]
        shards.append(DeclaredShard(glob.escape(split.name), split.dim or 0, axis, length, fused or 1))
    every_name = {piece.name for rank in model.ranks for piece in rank.pieces}
    return Inferred(Declarations(mesh, _with_patterns(shards, every_name)), unknown, guessed)


def _with_dim(split: _Split) -> _Split:
    """Fill in the dim and the number of shards, if the ranks' shapes fall short of the whole along just one."""
    shapes = {tensor.piece.shape for tensor in split.tensors.values()}
    is_plain = not any(tensor.piece.axes for tensor in split.tensors.values())
    if any(len(shape) != len(split.shape) for shape in shapes):
        return split
    dims = {dim for shape in shapes for dim, size in enumerate(shape) if size != split.shape[dim]}
    if len(dims) == 1:
        split.dim = dims.pop()
        count = math.ceil(split.shape[split.dim] / max(split.lengths().values()))
        split.count = count if count > 1 and is_plain else 0
    return split


def _indices(length: int, axis: Axis, rank: int, fused: int = 1) -> np.ndarray:
    """Return the indices that a rank holds, of tensors that are each split as `torch.chunk` splits."""
    each = np.arange(length).reshape(fused, -1)
    size = math.ceil(each.shape[1] / axis.size)
    return each[:, axis.index(rank) * size :][:, :size].ravel()


def _fitting_axes(splits: Sequence[_Split], ranks: int, batch_of: Sequence[Hashable]) -> list[Axis]:
    """Return the axes that fit the shapes. Each kind of evidence then narrows them, unless it fits none."""
    count = splits[0].count

    def fits_shapes(axis: Axis, split: _Split) -> bool:
        length = split.shape[split.dim or 0]
        has_sizes = all(size == len(_indices(length, axis, rank)) for rank, size in split.lengths().items())
        return has_sizes and len(set(map(axis.index, split.tensors))) == count

    def follows_index(figure: Callable[[MeshTensor], int]) -> Callable[[Axis, _Split], bool]:
        return lambda axis, split: len({(axis.index(r), figure(each)) for r, each in split.tensors.items()}) == count

    def shares_batches(axis: Axis, split: _Split) -> bool:
        return _shares_batches(axis, batch_of)

    axes = [Axis(stride, count) for stride in range(1, ranks) if ranks % (stride * count) == 0]
    axes = [axis for axis in axes if all(fits_shapes(axis, split) for split in splits)]
    by_weights = follows_index(lambda tensor: tensor.weight_bits)
    by_gradients = follows_index(lambda tensor: tensor.gradient_bits)
    for fits in (by_weights, by_gradients, shares_batches):
        axes = [axis for axis in axes if all(fits(axis, split) for split in splits)] or axes
    return axes


def _shares_batches(axis: Axis, batch_of: Sequence[Hashable]) -> bool:
    return all(batch == batch_of[rank - axis.index(rank) * axis.stride] for rank, batch in enumerate(batch_of))


def _name_axes(
    axes: Sequence[Axis], model: JobModel, batch_of: Sequence[Hashable]
) -> tuple[dict[str, int], dict[Axis, str]]:
    """Return a mesh that has the axes which the job does not name itself, and the name of each axis."""
    names: dict[Axis, str] = {}
    for axis in axes:
        for name in model.axes.sizes:
            if all(each.axes[name] == (axis.index(rank), axis.size) for rank, each in enumerate(model.ranks)):
                names.setdefault(axis, name)
    unnamed = [axis for axis in axes if axis not in names]
    if len(unnamed) != 1:
        return {}, names
    axis = unnamed[0]
    taken = {*model.ranks[0].axes}
    name = "tp" if _shares_batches(axis, batch_of) and "tp" not in taken else "shards"
    outer = len(model.ranks) // (axis.stride * axis.size)
    mesh = {"outer": outer, name: axis.size, "inner": axis.stride}
    has_stages = len({frozenset(piece.name for piece in rank.pieces) for rank in model.ranks}) > 1
    others = [other for other, size in mesh.items() if other != name and size > 1]
    renamed = {others[0]: "dp"} if len(others) == 1 and not has_stages and "dp" not in taken else {}
    return {renamed.get(other, other): size for other, size in mesh.items() if size > 1}, names | {axis: name}


def _confirm(split: _Split, axis: Axis, reference: JobModel, kept: Kept, theirs: Kept) -> bool:
    """Set the shards against the reference's weights. Return False if they are its elements, in an unknown order."""
    assert split.param.counterpart is not None and split.dim is not None
    pieces = pieces_of(reference.params[split.param.counterpart].parts[0], theirs)
    holders = {axis.index(rank): (rank, tensor.piece.name) for rank, tensor in split.tensors.items()}
    if not pieces or not all(holder in kept for holder in holders.values()):
        return True
    whole = join_pieces([(each.piece, each.values.read()) for each in pieces])
    if whole.min() == whole.max():
        return True
    shards = {rank: kept[rank, name][0].values.read() for rank, name in holders.values()}
    length, tolerance = split.shape[split.dim], 2 * FORMATS["bf16"].roundoff
    for fused in range(1, _MOST_FUSED + 1):
        if fused == 1 or length % (fused * axis.size) == 0:
            expected = {rank: whole.take(_indices(length, axis, rank, fused), split.dim) for rank in shards}
            if all(np.allclose(shards[rank], expected[rank], tolerance, 0) for rank in shards):
                split.fused = fused
                return True
    elements = np.sort(np.concatenate([shard.ravel() for shard in shards.values()]))
    return not np.allclose(elements, np.sort(whole.ravel()), tolerance, 0)


def _fused_like_its_weight(split: _Split, splits: Sequence[_Split]) -> int | None:
    """A new bias is constant, and shows nothing. It lies as the rows of its module's weight do."""
    module = split.name.rpartition(".")[0]
    for other in splits:
        has_same_rows = other.dim == split.dim == 0 and other.shape[0] == split.shape[0]
        if other.name.rpartition(".")[0] == module and has_same_rows and other.fused:
            return other.fused
    return None


def _with_patterns(shards: Sequence[DeclaredShard], every_name: set[str]) -> tuple[DeclaredShard, ...]:
    """Give all layers one entry, where a pattern for their numbers matches them and nothing else."""
    groups: dict[DeclaredShard, list[DeclaredShard]] = {}
    for shard in shards:
        pattern = re.sub(r"(?<![^.])\d+(?=\.)", "*", shard.names)
        groups.setdefault(DeclaredShard(pattern, shard.dim, shard.axis, shard.length, shard.fused), []).append(shard)
    merged: list[DeclaredShard] = []
    for general, members in groups.items():
        matches = sum(fnmatchcase(name, general.names) for name in every_name)
        merged += [general] if 1 < len(members) == matches else members
    return tuple(merged)


def as_toml(inferred: Inferred) -> str:
    """Return the file for `--declare`, with a comment on each entry that the user must check."""
    declarations = inferred.declarations
    lines = (
        ["[mesh]", *(f"{axis} = {size}" for axis, size in declarations.mesh.items()), ""] if declarations.mesh else []
    )
    for shard in declarations.shard:
        is_open = any(fnmatchcase(name, shard.names) for name in (*inferred.unknown, *inferred.guessed))
        lines.append("[[shard]]    # check this one" if is_open else "[[shard]]")
        lines += [f"names = {json.dumps(shard.names)}", f"dim = {shard.dim}", f"axis = {json.dumps(shard.axis)}"]
        if shard.length is not None:
            lines.append(f"length = {shard.length}")
        if shard.fused > 1:
            lines.append(f"fused = {shard.fused}")
        lines.append("")
    return "\n".join(lines)
