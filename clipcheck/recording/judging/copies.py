"""Finds out which of the ranks' tensors are copies of one another.

A DTensor says which ranks share it. A plain tensor says nothing: under one name, two ranks may hold copies, shards,
different experts, or different layers of a pipeline. Equal bits are the evidence for copies.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from clipcheck.core.pieces import Piece
from clipcheck.recording.reading import Rank
from clipcheck.recording.records import Block

Region = Hashable
"""Says which elements of a tensor a piece holds."""


def region_of(piece: Piece) -> Region:
    """Return a key that is equal for pieces which hold the same elements."""
    return piece.runs, piece.span


@dataclass(eq=False)
class Tensor:
    """A parameter as the ranks of one mesh hold it."""

    piece: Piece
    """That of its first rank."""
    stage: int
    ranks: list[int] = field(default_factory=list)
    weights: dict[Region, int] = field(default_factory=dict)
    gradients: dict[Region, int] = field(default_factory=dict)
    """The checksums of its parts, when it first had a gradient."""
    is_constant: bool = True
    is_trained: bool = False

    @property
    def weight_bits(self) -> int:
        """The checksum of all its weights."""
        return sum(self.weights.values()) % 2**64

    @property
    def gradient_bits(self) -> int:
        """The checksum of all its gradient, which is 0 for zeros."""
        return sum(self.gradients.values()) % 2**64


@dataclass(eq=False)
class Copies:
    """Tensors that should be equal."""

    tensors: list[Tensor]
    is_doubtful: bool = False
    """Whether it has the name and weights of another, and so may be a copy of that whose gradient is wrong."""

    @property
    def first(self) -> Tensor:
        """The tensor that stands for all."""
        return self.tensors[0]

    @property
    def names(self) -> list[str]:
        """Every name that it has."""
        return list(dict.fromkeys(name for each in self.tensors for name in (each.piece.name, *each.piece.aliases)))


def find_copies(ranks: Sequence[Rank], stages: Sequence[int]) -> list[Copies]:
    """Return the job's tensors, each with its copies, in the order of the model."""
    tensors = _tensors(ranks, stages)
    by_name: dict[tuple, list[Tensor]] = {}
    for tensor in tensors:
        by_name.setdefault((tensor.piece.name, tensor.piece.shape), []).append(tensor)
    contents = _contents(tensors, len(ranks))
    found = _join_tied([each for own in by_name.values() for each in _of_one_name(own, contents)])
    return sorted(found, key=lambda each: (each.first.stage, each.first.piece.order, each.first.ranks[0]))


def _first_rows(rank: Rank, blocks: Iterator[Block | None]) -> dict[str, tuple[Piece, int, bool]]:
    """Return each name's piece, checksum and constancy, in the first of the blocks that has it."""
    found: dict[str, tuple[Piece, int, bool]] = {}
    seen: set[int] = set()
    for rows in (rank.rows(block) for block in blocks if block is not None):
        if not seen.issuperset(numbers := rows["piece"].tolist()):
            seen.update(numbers)
            for number, bits, constant in zip(numbers, rows["checksum"].tolist(), rows["is_constant"], strict=True):
                found.setdefault(rank.pieces[number].name, (rank.pieces[number], bits, constant))
    return found


def _tensors(ranks: Sequence[Rank], stages: Sequence[int]) -> list[Tensor]:
    found: dict[tuple, Tensor] = {}
    for number, rank in enumerate(ranks):
        updates = [update for step in sorted(rank.updates) for update in rank.updates[step]]
        weights = _first_rows(rank, (update.weights for update in updates))
        taken = (update.before for update in updates if update.found_by != "backward")
        gradients = _first_rows(rank, (update.consumed for update in updates)) | _first_rows(rank, taken)
        for name, (piece, bits, is_constant) in (gradients | weights).items():
            key = stages[number], name, piece.shape, piece.mesh
            tensor = found.get(key) or found.setdefault(key, Tensor(piece, stages[number]))
            tensor.ranks.append(number)
            if name in weights:
                tensor.weights.setdefault(region_of(piece), bits)
                tensor.is_constant &= bool(is_constant)
            if name in gradients:
                tensor.gradients.setdefault(region_of(gradients[name][0]), gradients[name][1])
                tensor.is_trained = True
    return list(found.values())


def _contents(tensors: Sequence[Tensor], ranks: int) -> list[int]:
    """Return a number for each rank, which is equal on ranks that hold, or share in, the same weights."""
    contents = [0] * ranks
    for tensor in tensors:
        own = hash((tensor.piece.name, tensor.piece.shape, tensor.weight_bits))
        for rank in tensor.ranks:
            contents[rank] += own
    return contents


def _of_one_name(tensors: Sequence[Tensor], contents: Sequence[int]) -> list[Copies]:
    """Equal gradients show copies. So do equal weights, between ranks whose other weights are equal too."""
    found: list[Copies] = []
    by_gradient: dict[int, Copies] = {}
    by_weights: dict[tuple, Copies] = {}
    for tensor in tensors:
        weights, gradient = tensor.weight_bits, tensor.gradient_bits
        key = (tensor.stage, weights, contents[tensor.ranks[0]] if gradient else None)
        own = by_gradient.get(gradient) or by_weights.get(key)
        if own is None:
            found.append(own := Copies([]))
        own.tensors.append(tensor)
        by_weights.setdefault(key, own)
        if gradient:
            by_gradient.setdefault(gradient, own)
    alike: dict[tuple, list[Copies]] = {}
    for each in found:
        alike.setdefault((each.first.stage, each.first.weight_bits), []).append(each)
    for each in (each for own in alike.values() if len(own) > 1 for each in own):
        each.is_doubtful = True
    return found


def _join_tied(found: Sequence[Copies]) -> list[Copies]:
    """Two stages may hold one weight under two names. Layers that were cloned differ at least in their gradients."""
    joined: dict[Hashable, Copies] = {}
    for each in found:
        first = each.first
        key: Hashable = (first.piece.shape, first.weight_bits, first.gradient_bits)
        ranks = {rank for tensor in joined[key].tensors for rank in tensor.ranks} if key in joined else set()
        if first.is_constant or not first.gradient_bits or first.ranks[0] in ranks or math.prod(first.piece.shape) < 2:
            key = each
        if key in joined:
            joined[key].tensors += each.tensors
        else:
            joined[key] = each
    return list(joined.values())
