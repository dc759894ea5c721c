"""Who holds what in a user's job. Every rank builds the same layouts from what all the ranks say."""

import enum
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch.distributed.device_mesh import DeviceMesh

from clipcheck.auditing.channel import Channel
from clipcheck.auditing.local_params import LocalParam
from clipcheck.capture.tensors import axis_names
from clipcheck.core.errors import InputError
from clipcheck.core.geometry import Grid
from clipcheck.core.param_layout import ParamLayout, Part, Placement
from clipcheck.torch_private import root_mesh

UNNAMED = "unnamed"
"""The axis of the ranks that a parameter's mesh leaves out, if no mesh of the job has a name for them."""
MeshPosition = tuple[Grid, tuple[int, ...]]
"""A mesh's axes, and a key that sorts ranks by the mesh that they are on, and then by their coordinate on it."""


class _ParamRecord(NamedTuple):
    """What one rank says of one parameter."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    placement: Placement
    position: MeshPosition
    """On the parameter's mesh or, for a whole plain tensor, on the stage's."""
    part: Part | None
    """None if the rank is not on that mesh."""
    is_live: bool
    tied: tuple[int, ...]
    expert: bool


class Difference(enum.Enum):
    """The ways in which ranks can disagree on a parameter."""

    HELD = enum.auto()
    SHAPE = enum.auto()
    GRADIENT = enum.auto()
    """Only one of them has a gradient."""
    VALUES = enum.auto()


class Disagreement(NamedTuple):
    """Two ranks that should hold the same part of a gradient, and do not."""

    param: ParamLayout
    ranks: tuple[int, int]
    difference: Difference


def _position(mesh: DeviceMesh | None) -> MeshPosition:
    if mesh is None:
        return (), ()
    return tuple(zip(axis_names(mesh), mesh.shape, strict=True)), (int(mesh.mesh.min()), *(mesh.get_coordinate() or ()))


def _coordinates(params: Sequence[LocalParam], mesh: DeviceMesh | None) -> dict[str, int]:
    """Return this rank's index along every axis that the user has named, on a mesh or on one that it was cut from."""
    meshes = {id(each): each for each in (mesh, *(own for param in params for own in param.meshes)) if each is not None}
    found: dict[str, int] = {}
    for each in (*meshes.values(), *map(root_mesh, meshes.values())):
        for axis, index in zip(each.mesh_dim_names or (), each.get_coordinate() or (), strict=False):
            found.setdefault(axis, index)
    return found


def _records(params: Sequence[LocalParam], stage_position: MeshPosition) -> list[_ParamRecord]:
    meshes = {id(param.mesh): param.mesh for param in params if param.mesh is not None}
    positions = {key: _position(mesh) for key, mesh in meshes.items()}
    return [
        _ParamRecord(
            name=param.facts.name,
            shape=param.shape,
            dtype=param.dtype,
            placement=param.placement,
            position=positions.get(id(param.mesh), stage_position),
            part=param.part if param.is_on_mesh else None,
            is_live=param.is_live,
            tied=tuple(map(int, param.facts.tied)),
            expert=bool(param.facts.expert),
        )
        for param in params
    ]


class JobLayout:
    """The layout of the job, and of each parameter of the whole model. Making one is a collective."""

    def __init__(
        self, channel: Channel, params: Sequence[LocalParam], mesh: DeviceMesh | None, pp_mesh: DeviceMesh | None
    ) -> None:
        stage, position = 0 if pp_mesh is None else pp_mesh.get_local_rank(), _position(mesh)
        said = channel.gather(
            (stage, position, _records(params, position)), tuple[int, MeshPosition, list[_ParamRecord]]
        )
        self._coordinates = channel.gather(_coordinates(params, mesh), dict[str, int])
        self._stage_of = [stage for stage, _, _ in said]
        self._stages = [
            [rank for rank, own in enumerate(self._stage_of) if own == stage] for stage in sorted(set(self._stage_of))
        ]
        if len({len(ranks) for ranks in self._stages}) > 1:
            raise InputError("pp_mesh puts more ranks in one stage than in another. Pass it on every rank.")
        self._arrangements: dict[Hashable, tuple[tuple[str, ...], np.ndarray]] = {}
        records = [own for _, _, own in said]
        names = self._identify(records)
        holders: dict[str, dict[int, _ParamRecord]] = {}
        for rank, own in enumerate(records):
            for name, record in zip(names[rank], own, strict=True):
                holders.setdefault(name, {})[rank] = record

        self.own = dict(zip(names[channel.rank], params, strict=True))
        """This rank's parameters, by their names in the whole model."""
        self.params = [self._layout(name, own) for name, own in holders.items()]
        self.absences = [each for param in self.params if (each := next(self._absences(param, holders), None))]
        """The parameters that should be alike on all the ranks of a stage, and that some lack."""
        axes, ranks = self._arrange([said[rank][1] for rank in self._stages[0]])
        self.grid: Grid = tuple(
            (axis, size)
            for axis, size in zip(axes, ranks.shape, strict=True)
            if size > 1 or axis in dict(said[0][1][0])
        ) or (("world", 1),)
        """The job's axes, as the stage's mesh shows them."""
        self.is_in_rank_order = bool((ranks.ravel() == np.arange(ranks.size)).all())
        grids = [self.grid, *(record.position[0] for own in records for record in own)]
        self.axis_sizes = {axis: size for grid in grids for axis, size in grid if axis != "pp"}
        """The size of every axis within a stage that any parameter is on."""

    def _identify(self, records: Sequence[Sequence[_ParamRecord]]) -> list[list[str]]:
        """A name means one parameter within a stage. Tied weights are matched by their stages, shape and order."""
        keys: list[list[Hashable]] = [[] for _ in records]
        first: dict[Hashable, tuple[str, int]] = {}
        for stage, own, own_keys in zip(self._stage_of, records, keys, strict=True):
            seen: Counter[Hashable] = Counter()
            for record in own:
                kind = (record.tied, record.shape) if len(record.tied) > 1 else (stage, record.name)
                seen[kind] += 1
                own_keys.append((kind, seen[kind]))
                first.setdefault(own_keys[-1], (record.name, stage))
        uses = Counter(name for name, _ in first.values())
        names: dict[Hashable, str] = {}
        taken: Counter[str] = Counter()
        for key, (name, stage) in first.items():
            if uses[name] > 1:
                name = f"{name} (stage {stage})"
            taken[name] += 1
            names[key] = name if taken[name] == 1 else f"{name} (part {taken[name]})"
        return [[names[key] for key in own_keys] for own_keys in keys]

    def _arrange(self, positions: Sequence[MeshPosition]) -> tuple[tuple[str, ...], np.ndarray]:
        """Arrange all the ranks along `pp`, then whatever one stage's meshes leave out, then their own axes."""
        key = tuple(positions)
        if key not in self._arrangements:
            grid, order = positions[0][0], sorted(range(len(positions)), key=lambda index: positions[index][1])
            if len(positions) != len(self._stages[0]) or len(positions) % math.prod(size for _, size in grid):
                grid, order = (), list(range(len(self._stages[0])))
            ranks = np.array(self._stages)[:, order].reshape(len(self._stages), -1, *(size for _, size in grid))
            own = [axis for axis, _ in grid]
            outer, order = self._name_outer(ranks[0], own)
            ranks = ranks[:, order].reshape(len(ranks), *(size for _, size in (*outer, *grid)))
            self._arrangements[key] = ("pp", *(axis for axis, _ in outer), *own), ranks
        return self._arrangements[key]

    def _name_outer(self, meshes: np.ndarray, own: Sequence[str]) -> tuple[Grid, list[int]]:
        """Return the user's axes that tell a stage's meshes apart, and the order of the meshes along those."""
        count, grid = len(meshes), []
        keys: list[tuple[int, ...]] = [()] * count
        rows = meshes.reshape(count, -1).tolist()
        for axis in self._coordinates[rows[0][0]]:
            indices = [{self._coordinates[rank].get(axis, -1) for rank in row} for row in rows]
            if axis in own or any(len(each) > 1 or -1 in each for each in indices):
                continue
            size, finer = len(set().union(*indices)), [(*key, *each) for key, each in zip(keys, indices, strict=True)]
            if size > 1 and len(set(finer)) == size * len(set(keys)):
                keys = finer
                grid.append((axis, size))
        if len(set(keys)) < count:
            return ((UNNAMED if own else "world", count),), list(range(count))
        return tuple(grid), sorted(range(count), key=keys.__getitem__)

    def _layout(self, name: str, holders: Mapping[int, _ParamRecord]) -> ParamLayout:
        live = frozenset(rank for rank, own in holders.items() if own.is_live)
        record, stage = holders[min(live or holders)], self._stage_of[min(holders)]
        axes, ranks = self._arrange([own.position for rank, own in holders.items() if self._stage_of[rank] == stage])
        # A mesh of the user's may reuse a name that has a meaning here.
        axes = tuple(f"{axis} of the mesh" if axis in axes[:dim] else axis for dim, axis in enumerate(axes))
        parts = {rank: own.part for rank, own in holders.items() if own.part is not None}
        return ParamLayout(name, record.shape, record.dtype, record.placement, axes, ranks, parts, live, record.expert)

    def _absences(
        self, param: ParamLayout, all_holders: Mapping[str, Mapping[int, _ParamRecord]]
    ) -> Iterator[Disagreement]:
        if not param.live or param.placement.is_plain_shard:
            return
        holders, first = all_holders[param.name], min(param.live)
        stages = holders[first].tied or (self._stage_of[first],)
        live_shards = {param.parts[rank].replica for rank in param.live}
        for rank, stage in enumerate(self._stage_of):
            if stage not in stages:
                continue
            own = holders.get(rank)
            if own is None:
                yield Disagreement(param, (first, rank), Difference.HELD)
            elif own.shape != param.shape:
                yield Disagreement(param, (first, rank), Difference.SHAPE)
            elif not own.is_live and own.part is not None and own.part.replica in live_shards:
                yield Disagreement(param, (first, rank), Difference.GRADIENT)
