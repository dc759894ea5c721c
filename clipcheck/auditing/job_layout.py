"""Who holds what in a user's job. Every rank builds the same layouts from what all the ranks say."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch.distributed.device_mesh import DeviceMesh

from clipcheck.auditing.channel import Channel
from clipcheck.capture.given_params import LocalParam
from clipcheck.capture.positions import Axes, mesh_axes
from clipcheck.capture.tensors import axis_names, ranks_on
from clipcheck.core.axes import OTHER_RANKS, Arranged, JobAxes
from clipcheck.core.disagreements import Difference, Disagreement
from clipcheck.core.errors import InputError
from clipcheck.core.geometry import Grid, order_of
from clipcheck.core.param_layout import ParamLayout, Placement, RankLayout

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
    part: RankLayout | None
    """None if the rank is not on that mesh."""
    is_live: bool
    tied: tuple[int, ...]
    expert: bool


def _position(mesh: DeviceMesh | None) -> MeshPosition:
    if mesh is None:
        return (), ()
    grid = tuple(zip(axis_names(mesh), mesh.shape, strict=True))
    return grid, (int(ranks_on(mesh).min()), *(mesh.get_coordinate() or ()))


def _named_axes(params: Sequence[LocalParam], stage_mesh: DeviceMesh | None) -> Axes:
    """Return where this rank lies along every axis that the user has named."""
    meshes = [stage_mesh, *(mesh for param in params for mesh in param.meshes)]
    return mesh_axes([mesh for mesh in meshes if mesh is not None and mesh.mesh_dim_names])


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
        self._stage_of = channel.gather(stage, int)
        self._named_axes = channel.gather(_named_axes(params, mesh), Axes)
        positions = channel.gather(position, MeshPosition)
        records = channel.gather(_records(params, position), list[_ParamRecord])
        stages: dict[int, list[int]] = {stage: [] for stage in sorted(self._stage_of)}
        for rank, stage in enumerate(self._stage_of):
            stages[stage].append(rank)
        self._stages = list(stages.values())
        if len(set(map(len, self._stages))) > 1:
            raise InputError("pp_mesh puts more ranks in one stage than in another. Pass it on every rank.")
        self._arrangements: dict[Hashable, Arranged] = {}
        names = self._identify(records)
        by_name: dict[str, dict[int, _ParamRecord]] = {}
        for rank, of_rank in enumerate(records):
            for name, record in zip(names[rank], of_rank, strict=True):
                by_name.setdefault(name, {})[rank] = record

        self.local_params = dict(zip(names[channel.rank], params, strict=True))
        """This rank's parameters, by their names in the whole model."""
        self.params = [self._layout(name, by_rank) for name, by_rank in by_name.items()]
        self.absences = [absence for param in self.params if (absence := self._absence(param, by_name[param.name]))]
        """The parameters that should be alike on all the ranks of a stage, and that some lack."""
        job, stage_axes = self._arrange([positions[rank] for rank in self._stages[0]]), dict(positions[0][0])
        shown = tuple((axis, size) for axis, size in job.grid if size > 1 or axis in stage_axes)
        self.grid: Grid = shown or ((OTHER_RANKS, 1),)
        """The job's axes, as the stage's mesh shows them."""
        self.is_in_rank_order = not order_of(job.ranks)
        grids = [self.grid, *(record.position[0] for of_rank in records for record in of_rank)]
        self.axis_sizes = {axis: size for grid in grids for axis, size in grid if axis != "pp"}
        """The size of every axis within a stage that any parameter is on."""

    def _identify(self, records: Sequence[Sequence[_ParamRecord]]) -> list[list[str]]:
        """A name means one parameter within a stage. Tied weights are matched by their stages, shape and order."""
        keys: list[list[Hashable]] = [[] for _ in records]
        first: dict[Hashable, tuple[str, int]] = {}
        for rank, stage in enumerate(self._stage_of):
            seen: Counter[Hashable] = Counter()
            for record in records[rank]:
                kind = (record.tied, record.shape) if len(record.tied) > 1 else (stage, record.name)
                seen[kind] += 1
                keys[rank].append((kind, seen[kind]))
                first.setdefault(keys[rank][-1], (record.name, stage))
        uses = Counter(name for name, _ in first.values())
        names: dict[Hashable, str] = {}
        taken: Counter[str] = Counter()
        for key, (name, stage) in first.items():
            if uses[name] > 1:
                name = f"{name} (stage {stage})"
            taken[name] += 1
            names[key] = name if taken[name] == 1 else f"{name} (part {taken[name]})"
        return [[names[key] for key in of_rank] for of_rank in keys]

    def _arrange(self, positions: Sequence[MeshPosition]) -> Arranged:
        """Arrange all the ranks along `pp`, then whatever one stage's meshes leave out, then their own axes."""
        key = tuple(positions)
        if key not in self._arrangements:
            grid, order = dict(positions[0][0]), sorted(range(len(positions)), key=lambda index: positions[index][1])
            if len(positions) != len(self._stages[0]) or len(positions) % math.prod(grid.values()):
                grid, order = {}, list(range(len(self._stages[0])))
            meshes = np.array(self._stages)[:, order].reshape(len(self._stages), -1, *grid.values())
            outer = self._arrange_meshes(meshes[0], grid)
            self._arrangements[key] = Arranged(("pp", *outer.axes, *grid), meshes[:, outer.ranks])
        return self._arrangements[key]

    def _arrange_meshes(self, meshes: np.ndarray, inner_axes: Collection[str]) -> Arranged:
        """Arrange a stage's meshes, as if each were a rank, along the user's axes on which each has one index."""
        of_meshes = []
        for ranks in meshes.reshape(len(meshes), -1).tolist():
            outer = {axis: at for axis, at in self._named_axes[ranks[0]].items() if axis not in inner_axes}
            for rank in ranks:
                outer = {axis: at for axis, at in outer.items() if self._named_axes[rank].get(axis) == at}
            of_meshes.append(outer)
        job_axes = JobAxes(of_meshes)
        arranged = job_axes.arranged()
        if math.prod(job_axes.sizes.get(axis, 0) for axis in arranged.axes) == len(meshes):  # the named ones suffice
            return arranged
        return Arranged((UNNAMED if inner_axes else OTHER_RANKS,), np.arange(len(meshes)))

    def _layout(self, name: str, records: Mapping[int, _ParamRecord]) -> ParamLayout:
        live = frozenset(rank for rank, record in records.items() if record.is_live)
        first, stage = records[min(live or records)], self._stage_of[min(records)]
        axes, ranks = self._arrange([records[rank].position for rank in records if self._stage_of[rank] == stage])
        # A mesh of the user's may reuse a name that has a meaning here.
        axes = tuple(f"{axis} of the mesh" if axis in axes[:dim] else axis for dim, axis in enumerate(axes))
        parts = {rank: record.part for rank, record in records.items() if record.part is not None}
        return ParamLayout(name, first.shape, first.dtype, first.placement, axes, ranks, parts, live, first.expert)

    def _absence(self, param: ParamLayout, records: Mapping[int, _ParamRecord]) -> Disagreement | None:
        """Return the first rank that lacks the parameter, its shape or its gradient, beside one that has them."""
        if not param.live or param.placement.is_plain_shard:
            return None
        first = min(param.live)
        stages = records[first].tied or (self._stage_of[first],)
        live_shards = {param.parts[rank].replica for rank in param.live}
        for rank, stage in enumerate(self._stage_of):
            if stage not in stages:
                continue
            record = records.get(rank)
            if record is None:
                return Disagreement(param, (first, rank), Difference.HELD)
            if record.shape != param.shape:
                return Disagreement(param, (first, rank), Difference.SHAPE)
            if not record.is_live and record.part is not None and record.part.replica in live_shards:
                return Disagreement(param, (first, rank), Difference.GRADIENT)
        return None
