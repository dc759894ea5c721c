"""Finds out which of the ranks' tensors are replicas of one another.

A DTensor says which ranks share it. A plain tensor says nothing: under one name, two ranks may hold replicas, shards,
different experts, or different layers of a pipeline. Equal bits are the evidence for replicas.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from clipcheck.core.pieces import Piece
from clipcheck.core.recording_format import Block
from clipcheck.core.recordings import RankLog

Region = Hashable
"""Says which elements of a tensor a piece holds."""


def region_of(piece: Piece) -> Region:
    """Return a key that is equal for pieces which hold the same elements."""
    return piece.runs, piece.span


@dataclass(eq=False)
class MeshTensor:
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
class ReplicaSet:
    """Tensors that should be equal."""

    tensors: list[MeshTensor]
    is_doubtful: bool = False
    """Whether it has the name and weights of another, and so may be a replica of that whose gradient is wrong."""

    @property
    def first(self) -> MeshTensor:
        """The tensor that stands for all."""
        return self.tensors[0]

    @property
    def names(self) -> list[str]:
        """Every name that it has."""
        return list(
            dict.fromkeys(name for tensor in self.tensors for name in (tensor.piece.name, *tensor.piece.aliases))
        )


def find_replica_sets(ranks: Sequence[RankLog], stages: Sequence[int]) -> list[ReplicaSet]:
    """Return the job's tensors, each with its replicas, in the order of the model."""
    tensors = _tensors(ranks, stages)
    by_name: dict[tuple, list[MeshTensor]] = {}
    for tensor in tensors:
        by_name.setdefault((tensor.piece.name, tensor.piece.shape), []).append(tensor)
    contents = _contents(tensors, len(ranks))
    replica_sets = []
    for namesakes in by_name.values():
        replica_sets += _of_one_name(namesakes, contents)
    replica_sets = _join_tied(replica_sets)
    return sorted(
        replica_sets, key=lambda replicas: (replicas.first.stage, replicas.first.piece.order, replicas.first.ranks[0])
    )


def _first_rows(rank: RankLog, blocks: Iterator[Block | None]) -> dict[str, tuple[Piece, int, bool]]:
    """Return each name's piece, checksum and constancy, in the first of the blocks that has it."""
    rows_by_name: dict[str, tuple[Piece, int, bool]] = {}
    names = [piece.name for piece in rank.pieces]
    for rows in (rank.rows(block) for block in blocks if block is not None):
        numbers = rows["piece"].tolist()
        pieces = map(rank.pieces.__getitem__, numbers)
        facts = zip(pieces, rows["checksum"].tolist(), rows["is_constant"].tolist(), strict=True)
        for name, fact in zip(map(names.__getitem__, numbers), facts, strict=True):
            rows_by_name.setdefault(name, fact)
        if rows_by_name.keys() >= set(names):
            break
    return rows_by_name


def _tensors(ranks: Sequence[RankLog], stages: Sequence[int]) -> list[MeshTensor]:
    tensors: dict[tuple, MeshTensor] = {}
    for number, rank in enumerate(ranks):
        updates = rank.all_updates
        weights = _first_rows(rank, (update.weights for update in updates))
        taken = (update.before for update in updates if update.found_by != "backward")
        gradients = _first_rows(rank, (update.consumed for update in updates)) | _first_rows(rank, taken)
        for name, (piece, bits, is_constant) in (gradients | weights).items():
            key = stages[number], name, piece.shape, piece.mesh
            tensor = tensors.get(key) or tensors.setdefault(key, MeshTensor(piece, stages[number]))
            tensor.ranks.append(number)
            region = region_of(piece)
            if name in weights:
                tensor.weights.setdefault(region, bits)
                tensor.is_constant &= bool(is_constant)
            if name in gradients:
                own, bits, _ = gradients[name]
                tensor.gradients.setdefault(region if own is piece else region_of(own), bits)
                tensor.is_trained = True
    return list(tensors.values())


def _contents(tensors: Sequence[MeshTensor], ranks: int) -> list[int]:
    """Return a number for each rank, which is equal on ranks that hold, or share in, the same weights."""
    contents = [0] * ranks
    for tensor in tensors:
        digest = hash((tensor.piece.name, tensor.piece.shape, tensor.weight_bits))
        for rank in tensor.ranks:
            contents[rank] += digest
    return contents


def _of_one_name(tensors: Sequence[MeshTensor], contents: Sequence[int]) -> list[ReplicaSet]:
    """Sort tensors of one name and shape into sets of replicas.

    Equal gradients show replicas. So do equal weights, between ranks whose other weights are equal too.
    """
    replica_sets: list[ReplicaSet] = []
    by_gradient: dict[int, ReplicaSet] = {}
    by_weights: dict[tuple, ReplicaSet] = {}
    for tensor in tensors:
        weights, gradient = tensor.weight_bits, tensor.gradient_bits
        key = (tensor.stage, weights, contents[tensor.ranks[0]] if gradient else None)
        replicas = by_gradient.get(gradient) or by_weights.get(key)
        if replicas is None:
            replica_sets.append(replicas := ReplicaSet([]))
        replicas.tensors.append(tensor)
        by_weights.setdefault(key, replicas)
        if gradient:
            by_gradient.setdefault(gradient, replicas)
    alike: dict[tuple, list[ReplicaSet]] = {}
    for replicas in replica_sets:
        alike.setdefault((replicas.first.stage, replicas.first.weight_bits), []).append(replicas)
    for group in alike.values():
        for replicas in group:
            replicas.is_doubtful = len(group) > 1
    return replica_sets


def _join_tied(replica_sets: Sequence[ReplicaSet]) -> list[ReplicaSet]:
    """Join the weights that two stages hold under two names. Cloned layers differ at least in their gradients."""
    joined: dict[Hashable, ReplicaSet] = {}
    for replicas in replica_sets:
        first = replicas.first
        key: Hashable = (first.piece.shape, first.weight_bits, first.gradient_bits)
        ranks = {rank for tensor in joined[key].tensors for rank in tensor.ranks} if key in joined else set()
        if first.is_constant or not first.gradient_bits or first.ranks[0] in ranks or math.prod(first.piece.shape) < 2:
            key = replicas
        if key in joined:
            joined[key].tensors += replicas.tensors
        else:
            joined[key] = replicas
    return list(joined.values())
