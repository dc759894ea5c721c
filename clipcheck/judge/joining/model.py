"""The whole model of a recorded job: its parameters, and to which of them each piece of each rank belongs."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from clipcheck.core.axes import JobAxes
from clipcheck.core.geometry import Place
from clipcheck.core.param_layout import Placement
from clipcheck.core.piece_tables import PieceCatalogue
from clipcheck.core.pieces import Piece
from clipcheck.core.recordings import Recording
from clipcheck.core.text import name_ranks
from clipcheck.judge.joining.grouping import groups_in_order
from clipcheck.judge.joining.matching import match
from clipcheck.judge.joining.tensors import ReplicaSet, find_replica_sets


@dataclass(eq=False)
class JobParam:
    """One parameter of the whole model."""

    name: str
    parts: list[ReplicaSet]
    """There are several if ranks hold different tensors under its name, and do not say where those lie."""
    counterpart: int | None = None
    """Its number in the reference's model."""
    is_shard: bool = False
    """Whether the reference shows that its tensors are not all of it."""
    piece: Piece = field(init=False)
    """A piece of its gradient, if it has one, and otherwise of its weights."""

    def __post_init__(self) -> None:
        self.piece = self.parts[0].first.piece

    @property
    def is_placed(self) -> bool:
        """Whether the position of every element is known."""
        return len(self.parts) == 1 and not self.is_shard

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the whole, if it is placed."""
        return self.parts[0].first.piece.shape

    @property
    def size(self) -> int:
        """The number of its elements."""
        return sum(math.prod(part.first.piece.shape) for part in self.parts)

    @property
    def is_doubtful(self) -> bool:
        """Whether its parts may really be replicas."""
        return len(self.parts) > 1 and not self.is_shard and any(part.is_doubtful for part in self.parts)

    @property
    def placement(self) -> Placement:
        """How its gradient lies."""
        return Placement(
            self.piece.axes, tuple(Place(*place) for place in self.piece.places), not self.piece.is_dtensor
        )


class JobModel:
    """The parameters of a recorded job, under its reference's names if it has one.

    Pieces that hold the same elements of a parameter, on whichever ranks, share one number: their slot.
    """

    def __init__(self, recording: Recording, reference: "JobModel | None" = None) -> None:
        self.recording, self.ranks = recording, recording.ranks
        self.axes = JobAxes([rank.axes for rank in self.ranks])
        self.replica_sets = _without_untrained_models(find_replica_sets(self.ranks, self.axes.stages))
        self.params = (
            _by_name(self.replica_sets) if reference is None else _by_counterpart(self.replica_sets, reference)
        )
        self._number_slots()

    def _find_owners(self, kinds: Sequence[Piece]) -> list[int]:
        """Note to which part each name belongs on each rank. Return the number of each part's parameter."""
        self._names = {name: number for number, name in enumerate(dict.fromkeys(kind.name for kind in kinds))}
        self._owners = np.full((len(self._names), len(self.ranks)), -1, np.int32)
        holders = functools.cache(np.array)
        part_params: list[int] = []
        for number, param in enumerate(self.params):
            for part in param.parts:
                for tensor in part.tensors:
                    self._owners[self._names[tensor.piece.name], holders(tensor.ranks)] = len(part_params)
                part_params.append(number)
        return part_params

    def _number_slots(self) -> None:
        """Give each piece of each rank its slot, or -1 if it is empty or of no parameter."""
        tables = [rank.pieces for rank in self.ranks] or [PieceCatalogue().table([])]
        catalogue, counts = tables[0].catalogue, list(map(len, tables))
        self._part_params = np.array(self._find_owners(catalogue.kinds), np.int32)
        rank, starts = np.repeat(np.arange(len(tables)), counts), np.cumsum([0, *counts[:-1]])
        kind = np.concatenate([table.kind for table in tables])
        region = np.concatenate([table.region for table in tables])
        part = self._owners[np.array([self._names[each.name] for each in catalogue.kinds], int)[kind], rank]
        size = np.array([each.size for each in catalogue.regions], int)[region]
        team = np.array([-1 if each.team is None else each.team for each in catalogue.kinds], np.int32)[kind]

        rows, slots = np.flatnonzero((part >= 0) & (size > 0)), np.full(len(kind), -1, np.int32)
        slots[rows], firsts = groups_in_order(part[rows], region[rows])
        self.slots, self.teams = np.split(slots, starts[1:]), np.split(team, starts[1:])
        self.slot_params, self.slot_sizes = self._part_params[part[rows[firsts]]], size[rows[firsts]]

        # A gradient's pieces come after those of the weights, and one that is Partial says most.
        for candidates in (rows[firsts], rows[team[rows] >= 0]):
            last = np.full(len(self.params), -1)
            np.maximum.at(last, self._part_params[part[candidates]], candidates)
            for param, row in zip(self.params, last.tolist(), strict=True):
                if row >= 0:
                    param.piece = tables[rank[row]][row - starts[rank[row]]]

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The number of elements of each parameter."""
        return np.array([param.size for param in self.params], float)

    def param_named(self, rank: int, name: str, mesh: str) -> int | None:
        """Return the number of a rank's parameter. Under ZeRO, it may be only other ranks that keep any of it."""
        if name in self._names and (part := self._owners[self._names[name], rank]) >= 0:
            return int(self._part_params[part])
        by_mesh = self._by_stage_and_name.get((self.axes.stages[rank], name), {})
        return by_mesh.get(mesh, next(iter(by_mesh.values()), None))

    @functools.cached_property
    def _by_stage_and_name(self) -> dict[tuple[int, str], dict[str, int]]:
        numbers: dict[tuple[int, str], dict[str, int]] = {}
        for number, param in enumerate(self.params):
            for tensor in (tensor for part in param.parts for tensor in part.tensors):
                numbers.setdefault((tensor.stage, tensor.piece.name), {})[tensor.piece.mesh] = number
        return numbers

    def names(self, chosen: np.ndarray) -> tuple[str, ...]:
        """Return the names of some parameters, which are given by their numbers or by a mask."""
        return tuple(self.params[number].name for number in np.arange(len(self.params))[chosen])


def _without_untrained_models(replica_sets: list[ReplicaSet]) -> list[ReplicaSet]:
    """Drop a teacher or an average of the weights, which the recorder takes in until it has seen an optimizer."""
    trained = {
        replicas.first.piece.order[0]
        for replicas in replica_sets
        if any(tensor.is_trained for tensor in replicas.tensors)
    }
    return [replicas for replicas in replica_sets if replicas.first.piece.order[0] in trained or not trained]


def _by_name(replica_sets: Sequence[ReplicaSet]) -> list[JobParam]:
    parts: dict[tuple[str, int], list[ReplicaSet]] = {}
    for replicas in replica_sets:
        parts.setdefault((replicas.first.piece.name, replicas.first.stage), []).append(replicas)
    stages = Counter(name for name, _ in parts)
    return [
        JobParam(f"{name} (stage {at})" if stages[name] > 1 else name, namesakes)
        for (name, at), namesakes in parts.items()
    ]


def _by_counterpart(replica_sets: Sequence[ReplicaSet], reference: JobModel) -> list[JobParam]:
    """Return the parameters under the reference's names and in its order, and then those that it lacks."""
    numbers = {part: number for number, param in enumerate(reference.params) for part in param.parts}
    matches = match(replica_sets, reference.replica_sets)
    matched: dict[int, list[ReplicaSet]] = {}
    for replicas in replica_sets:
        if replicas in matches:
            matched.setdefault(numbers[matches[replicas]], []).append(replicas)
    wholes = {
        number
        for number, parts in matched.items()
        if reference.params[number].is_placed
        and all(part.first.piece.shape == reference.params[number].shape for part in parts)
    }
    differ = any(len({part.first.weight_bits for part in matched[number]}) > 1 for number in wholes)
    if differ and len(matched) < len(reference.params):
        return _by_name(replica_sets)  # ranks use one name for different tensors, and no weights show which is which
    params = []
    for number, parts in sorted(matched.items()):
        theirs = reference.params[number]
        if number in wholes:
            parts = [ReplicaSet([tensor for part in parts for tensor in part.tensors])]
        params.append(JobParam(theirs.name, parts, number, is_shard=theirs.is_placed and number not in wholes))
    others = _by_name([replicas for replicas in replica_sets if replicas not in matches])
    taken = {param.name for param in params}
    for param in others:
        if param.name in taken:
            param.name += f" ({name_ranks(param.parts[0].first.ranks)})"
    return params + others
