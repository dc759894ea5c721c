"""Finds out which of the ranks' tensors are replicas of one another.

A DTensor says which ranks share it. A plain tensor says nothing: under one name, two ranks may hold replicas, shards,
different experts, or different layers of a pipeline. Equal bits are the evidence for replicas.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from clipcheck.core.pieces import Piece
from clipcheck.core.recording_format import Block
from clipcheck.core.recordings import RankLog
from clipcheck.judge.joining.grouping import first_rows, groups_in_order, numbered

_SIGHTING = np.dtype(
    [
        ("rank", np.int32),
        ("name", np.int32),
        ("piece", np.int32),
        ("kind", np.int32),
        ("region", np.int32),
        ("checksum", np.uint64),
        ("is_constant", bool),
    ]
)
"""The first summary that one rank has of the weights or the gradient under one name."""


@dataclass(frozen=True, eq=False)
class MeshTensor:
    """A parameter as the ranks of one mesh hold it."""

    piece: Piece
    """That of its first rank."""
    stage: int
    ranks: tuple[int, ...]
    weight_bits: int
    """The checksum of all its weights."""
    gradient_bits: int
    """The checksum of all its first gradient, which is 0 for zeros."""
    is_constant: bool
    is_trained: bool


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


def _sightings(number: int, rank: RankLog, names: np.ndarray, blocks: Iterable[Block | None]) -> np.ndarray:
    """Return a sighting of each name, from the first of the blocks that has it. `names` numbers them by kind."""
    pieces, found = rank.pieces, [np.zeros(0, _SIGHTING)]
    own_names = names[pieces.kind]
    is_wanted = np.bincount(own_names) > 0
    for block in filter(None, blocks):
        if not is_wanted.any():
            break
        rows = rank.rows(block)
        firsts = first_rows(own_names[rows["piece"]], len(is_wanted))[is_wanted]
        chosen = np.sort(firsts[firsts < len(rows)])
        seen, piece = np.zeros(len(chosen), _SIGHTING), rows["piece"][chosen]
        seen["rank"], seen["name"], seen["piece"] = number, own_names[piece], piece
        seen["kind"], seen["region"] = pieces.kind[piece], pieces.region[piece]
        seen["checksum"], seen["is_constant"] = rows["checksum"][chosen], rows["is_constant"][chosen]
        is_wanted[seen["name"]] = False
        found.append(seen)
    return np.concatenate(found)


def _weights_and_gradients(ranks: Sequence[RankLog], names: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sightings of all ranks. A gradient is taken before the clip, if it was seen there."""
    weights, gradients = [], []
    for number, rank in enumerate(ranks):
        updates = rank.all_updates
        weights.append(_sightings(number, rank, names, [update.weights for update in updates]))
        blocks = [update.before for update in updates if update.found_by != "backward"]
        gradients.append(_sightings(number, rank, names, blocks + [update.consumed for update in updates]))
    return np.concatenate(weights), np.concatenate(gradients)


def _tensors(ranks: Sequence[RankLog], stages: Sequence[int]) -> list[MeshTensor]:
    if not ranks:
        return []
    kinds = ranks[0].pieces.catalogue.kinds
    weights, gradients = _weights_and_gradients(ranks, numbered(kind.name for kind in kinds))
    # What one rank holds under one name is described by its weights, or else by its gradient.
    both = np.concatenate([weights, gradients])
    holding, firsts = groups_in_order(both["rank"], both["name"])
    held = both[firsts]
    keys = numbered((kind.name, kind.shape, kind.mesh) for kind in kinds)
    order = np.argsort(held["rank"], kind="stable")
    tensor, firsts = groups_in_order(np.array(stages)[held["rank"][order]], keys[held["kind"][order]])
    of_weights, of_gradients = np.split(tensor[np.argsort(order)][holding], [len(weights)])
    held, count = held[order], len(firsts)

    holders = np.split(held["rank"][np.argsort(tensor, kind="stable")], np.cumsum(np.bincount(tensor))[:-1])
    weight_bits, gradient_bits = _checksums(weights, of_weights, count), _checksums(gradients, of_gradients, count)
    varies = np.bincount(of_weights[~weights["is_constant"]], minlength=count).tolist()
    trained = np.bincount(of_gradients, minlength=count).tolist()
    shared: dict[bytes, tuple[int, ...]] = {}
    tensors = []
    for number, (rank, piece) in enumerate(held[["rank", "piece"]][firsts].tolist()):
        key = holders[number].tobytes()
        if key not in shared:
            shared[key] = tuple(holders[number].tolist())
        facts = weight_bits[number], gradient_bits[number], not varies[number], bool(trained[number])
        tensors.append(MeshTensor(ranks[rank].pieces[piece], stages[rank], shared[key], *facts))
    return tensors


def _checksums(sightings: np.ndarray, tensor: np.ndarray, count: int) -> list[int]:
    """Return the sum, for each tensor, over the first sighting of each of its regions."""
    _, firsts = groups_in_order(tensor, sightings["region"])
    sums = np.zeros(count, np.uint64)
    np.add.at(sums, tensor[firsts], sightings["checksum"][firsts])
    return sums.tolist()


def _contents(tensors: Sequence[MeshTensor], ranks: int) -> list[int]:
    """Return a number for each rank, which is equal on ranks that hold, or share in, the same weights."""
    by_holders: Counter[tuple[int, ...]] = Counter()
    for tensor in tensors:
        by_holders[tensor.ranks] += hash((tensor.piece.name, tensor.piece.shape, tensor.weight_bits))
    contents = [0] * ranks
    for holders, digest in by_holders.items():
        for rank in holders:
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
