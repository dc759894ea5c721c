"""Who holds what. Every rank builds the same picture from what all the ranks say of their parameters."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch.distributed.device_mesh import DeviceMesh

from clipcheck.auditing.channel import Channel
from clipcheck.auditing.holdings import Holding
from clipcheck.core.errors import InputError
from clipcheck.diagnosis.evidence import Member
from clipcheck.fixtures.observing import local, placement_of


class Spot(NamedTuple):
    """Where one rank stands on one mesh."""

    axes: list[str]
    shape: list[int]
    coordinate: list[int] | None
    first: int
    """The mesh's lowest rank, which tells it from others of its kind."""


class Entry(NamedTuple):
    """What one rank says of one parameter."""

    name: str
    tied: list[int]
    expert: bool
    dtype: str
    placement: str
    shape: list[int]
    elements: int | None
    """How many this rank has of the gradient. None if it has no gradient."""
    spot: int
    """Which of the rank's spots is that of the parameter's mesh, or the stage's for a whole plain tensor."""
    roles: list[str]


@dataclass
class Logical:
    """One parameter of the whole model."""

    name: str
    holders: dict[int, tuple[int, Entry]] = field(default_factory=dict)
    """By rank: its place among the rank's holdings, and what the rank says."""

    @property
    def entry(self) -> Entry:
        entries = [entry for _, entry in self.holders.values()]
        return next((entry for entry in entries if entry.elements is not None), entries[0])


def _spot(mesh: DeviceMesh | None) -> Spot:
    if mesh is None:
        return Spot([], [], [], -1)
    axes = list(mesh.mesh_dim_names or (f"dim{i}" for i in range(mesh.ndim)))
    coordinate = mesh.get_coordinate()
    return Spot(axes, list(mesh.shape), None if coordinate is None else list(coordinate), int(mesh.mesh.min()))


def _entry(holding: Holding, spot: int, axes: int) -> Entry:
    facts, placement = holding.facts, placement_of(holding.tensor)
    roles = ["partial" if p.is_partial() else "replica" if p.is_replicate() else "split" for p in holding.placements]
    if not holding.placements:
        roles = ["replica" if facts.split_over is None else "split"] * axes
        placement += ", a shard" * (facts.split_over is not None)
    elements = local(holding.tensor).numel() if holding.is_live else None
    shape = list(holding.tensor.shape)
    return Entry(facts.name, list(facts.tied), facts.expert, holding.dtype, placement, shape, elements, spot, roles)


class JobLayout:
    def __init__(
        self, channel: Channel, holdings: Sequence[Holding], mesh: DeviceMesh | None, pp_mesh: DeviceMesh | None
    ) -> None:
        meshes = {id(each): each for each in (mesh, *(h.mesh for h in holdings if h.mesh is not None))}
        spots, numbers = list(map(_spot, meshes.values())), {key: i for i, key in enumerate(meshes)}
        places = [0 if holding.mesh is None else numbers[id(holding.mesh)] for holding in holdings]
        entries = [_entry(h, place, len(spots[place].axes)) for h, place in zip(holdings, places, strict=True)]
        told = channel.gather([0 if pp_mesh is None else pp_mesh.get_local_rank(), spots, entries])
        self.stage_of: list[int] = [stage for stage, _, _ in told]
        self.stages = [[r for r, own in enumerate(self.stage_of) if own == s] for s in sorted(set(self.stage_of))]
        if len({len(ranks) for ranks in self.stages}) > 1:
            raise InputError("pp_mesh puts more ranks in one stage than in another. Pass it on every rank.")
        self._spots = [[Spot(*spot) for spot in own] for _, own, _ in told]
        self._grids: dict[Any, tuple[list[str], np.ndarray]] = {}
        self.logicals = self._identify([[Entry(*entry) for entry in own] for _, _, own in told])

    def _identify(self, entries: Sequence[Sequence[Entry]]) -> list[Logical]:
        """A name means one parameter within a stage. Tied weights go by their stages, shape and order."""
        found: dict[Any, Logical] = {}
        for rank, own in enumerate(entries):
            ties: Counter[Any] = Counter()
            for index, entry in enumerate(own):
                key: Any = (self.stage_of[rank], entry.name)
                if len(entry.tied) > 1:
                    ties[tie := (*entry.tied, None, *entry.shape)] += 1
                    key = (tie, ties[tie])
                found.setdefault(key, Logical(entry.name)).holders[rank] = index, entry
        uses = Counter(logical.name for logical in found.values())
        for logical in found.values():
            logical.name += f" (stage {self.stage_of[min(logical.holders)]})" * (uses[logical.name] > 1)
        return list(found.values())

    def shard_of(self, rank: int, entry: Entry) -> tuple[int, ...]:
        """Equal on the ranks that hold the same elements."""
        coordinate = self._spots[rank][entry.spot].coordinate or ()
        return tuple(index for index, role in zip(coordinate, entry.roles, strict=False) if role == "split")

    def parts_of(self, rank: int, entry: Entry) -> int:
        """How many Partial parts make up each element."""
        shape = self._spots[rank][entry.spot].shape
        return math.prod(size for size, role in zip(shape, entry.roles, strict=True) if role == "partial")

    def is_on_mesh(self, rank: int, entry: Entry) -> bool:
        return self._spots[rank][entry.spot].coordinate is not None

    def outer_axis(self, logical: Logical, one: int, other: int) -> str:
        """The name for what lies between two ranks that no axis of the parameter's mesh joins."""
        return "pp" if self.stage_of[one] != self.stage_of[other] else list(self.member(logical).roles)[1]

    def axis_between(self, logical: Logical, one: int, other: int) -> str | None:
        """The one axis of the parameter's own mesh along which two ranks lie, if there is one."""
        a, b = (self._spots[rank][logical.holders[rank][1].spot] for rank in (one, other))
        apart = [axis for axis, i, j in zip(a.axes, a.coordinate or (), b.coordinate or (), strict=False) if i != j]
        return apart[0] if a.first == b.first and len(apart) == 1 else None

    def grid(self, ranks: Sequence[int], spots: Sequence[int]) -> tuple[list[str], np.ndarray]:
        """All the ranks along named axes: `pp`, then whatever the mesh leaves out, then the mesh's own."""
        key = (self.stage_of[ranks[0]], *spots)
        if key not in self._grids:
            own = [self._spots[rank][spot] for rank, spot in zip(ranks, spots, strict=True)]
            order = sorted(range(len(ranks)), key=lambda i: (own[i].first, own[i].coordinate or []))
            axes, shape = own[0].axes, own[0].shape
            if len(ranks) != len(self.stages[0]) or len(ranks) % math.prod(shape):
                axes, shape, order = [], [], list(range(len(self.stages[0])))
            grid = np.array(self.stages)[:, order].reshape(len(self.stages), -1, *shape)
            self._grids[key] = ["pp", "outer" if axes else "world", *axes], grid
        return self._grids[key]

    def member(self, logical: Logical) -> Member:
        entry, stage = logical.entry, self.stage_of[min(logical.holders)]
        ranks = [rank for rank in logical.holders if self.stage_of[rank] == stage]
        axes, grid = self.grid(ranks, [logical.holders[rank][1].spot for rank in ranks])
        outer = "split" if len(axes) == 2 and "split" in entry.roles else "replica"
        roles = dict(zip(axes, ["tied" if len(entry.tied) > 1 else "stage", outer, *entry.roles], strict=False))
        sizes = np.zeros(grid.size, dtype=int)
        for rank, (_, own) in logical.holders.items():
            sizes[rank] = own.elements or 0
        group = (entry.placement, *roles.items(), entry.expert, entry.dtype)
        return Member(logical.name, entry.placement, group, grid, roles, sizes)

    @property
    def axes(self) -> list[tuple[str, int]]:
        """The job's layout, as the stage's mesh shows it."""
        names, grid = self.grid(self.stages[0], [0] * len(self.stages[0]))
        sized = list(zip(names, grid.shape, strict=True))
        return [(name, size) for i, (name, size) in enumerate(sized) if size > 1 or i > 1] or [("world", 1)]

    @property
    def axis_sizes(self) -> dict[str, int]:
        """Of every axis that any parameter is on."""
        own = (pair for spots in self._spots for spot in spots for pair in zip(spot.axes, spot.shape, strict=True))
        return {**dict(self.axes), **dict(own)}

    @property
    def is_in_rank_order(self) -> bool:
        grid = self.grid(self.stages[0], [0] * len(self.stages[0]))[1]
        return bool((grid.ravel() == np.arange(grid.size)).all())
