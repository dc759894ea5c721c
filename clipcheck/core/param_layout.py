"""Who holds what: the part of each parameter that each rank has. Every source of observations describes it so."""

import enum
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clipcheck.core.geometry import Box, Grid, Mesh, Naming, Place, box_shape, cut, flat_positions, order_of


class Role(enum.StrEnum):
    """How the ranks along one axis share a parameter."""

    SPLIT = "split"
    PARTIAL = "partial"
    REPLICA = "replica"
    STAGE = "stage"
    """Along the pipeline, where one stage holds it."""
    TIED = "tied"
    """Along the pipeline, where several stages hold it."""


class Placement(NamedTuple):
    """How a tensor lies on its mesh."""

    axes: tuple[str, ...] = ()
    places: tuple[Place, ...] = ()
    plain: bool = True
    """Whether it is a plain tensor, which does not itself say any of this."""

    @property
    def split_axes(self) -> tuple[str, ...]:
        """The axes along which ranks hold different elements."""
        return tuple(axis for axis, place in zip(self.axes, self.places, strict=True) if place.splits)

    @property
    def partial_axes(self) -> tuple[str, ...]:
        """The axes along which ranks hold terms of a sum."""
        return tuple(axis for axis, place in zip(self.axes, self.places, strict=True) if place.is_partial)

    @property
    def is_plain_shard(self) -> bool:
        """Whether it is a plain tensor that differs between ranks."""
        return self.plain and bool(self.split_axes)

    def __str__(self) -> str:
        if self.is_plain_shard:
            return f"plain, split over ({', '.join(self.split_axes)})"
        if self.plain:
            return "plain"
        return f"({', '.join(map(str, self.places))}) on ({', '.join(self.axes)})"


class RankLayout(NamedTuple):
    """One rank's entry in a parameter's layout: which elements it holds, and with which ranks it shares them."""

    shape: tuple[int, ...]
    box: Box | None
    """Where the elements lie in the whole tensor, or None if that is not known."""
    replica: tuple[int, ...]
    """A key that is equal on the ranks which should hold the same elements."""
    team: tuple[int, ...]
    """The ranks whose values add up to these elements. Unless the tensor is Partial, that is this rank alone."""
    selects: str = ""
    """This is "max" or "min" if an element is not the sum of the team's values, but the largest or the smallest."""

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def positions(self, whole_shape: tuple[int, ...]) -> np.ndarray:
        """Return where the elements lie in the flattened whole."""
        positions = flat_positions(whole_shape, self.box or (), 0, self.size)
        return np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions


def part_on_mesh(shape: tuple[int, ...], places: Sequence[Place], mesh: np.ndarray, rank: int) -> RankLayout:
    """Return a rank's part of a tensor. `mesh` holds the ranks of that rank's mesh, with one dim for each place."""
    coordinate = np.unravel_index(np.argmax(mesh == rank), mesh.shape)
    steps = [(place, int(index)) for place, index in zip(places, coordinate, strict=True)]
    box = cut(shape, [(place, size, index) for (place, index), size in zip(steps, mesh.shape, strict=True)])
    replica = tuple(index for place, index in steps if place.splits)
    team = mesh[tuple(slice(None) if place.is_partial else index for place, index in steps)]
    selects = next((place.reduce_op for place in places if place.reduce_op in ("max", "min")), "")
    return RankLayout(box_shape(box), box, replica, tuple(np.ravel(team).tolist()), selects)


@dataclass(frozen=True, eq=False)
class ParamLayout:
    """One parameter of the whole model, and where its gradient lies."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    placement: Placement
    axes: tuple[str, ...]
    """The names of the dims of `ranks`. The pipeline's is "pp"."""
    ranks: np.ndarray
    """Every rank of the job, arranged along the axes."""
    parts: Mapping[int, RankLayout]
    """The part of each rank that holds the parameter."""
    live: frozenset[int]
    """The ranks that also have a gradient for it."""
    expert: bool = False
    naming: Naming = "axes"
    is_complex: bool = False
    """If so, `dtype` is that of the real and the imaginary parts."""

    @functools.cached_property
    def grid(self) -> Grid:
        """Each axis with its size."""
        return tuple(zip(self.axes, self.ranks.shape, strict=True))

    @functools.cached_property
    def mesh(self) -> Mesh:
        """The axes that the placement names."""
        return Mesh(self.grid, self.placement.axes, order_of(self.ranks), self.naming)

    @functools.cached_property
    def averaged_over(self) -> int:
        """The number by which the sum of the Partial terms is divided."""
        places = zip(self.placement.axes, self.placement.places, strict=True)
        return math.prod(self.mesh.size(axis) for axis, place in places if place.reduce_op == "avg")

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """How many elements of the gradient each rank has."""
        return np.array([self.parts[rank].size if rank in self.live else 0 for rank in range(self.ranks.size)])

    @functools.cached_property
    def stages(self) -> tuple[int, ...]:
        """The pipeline stages that hold the parameter."""
        return tuple(sorted({self.coordinate(rank).get("pp", 0) for rank in self.parts}))

    @functools.cached_property
    def shard_count(self) -> int:
        """How many different parts the parameter is split into."""
        return len({part.replica for part in self.parts.values()})

    @functools.cached_property
    def roles(self) -> dict[str, Role]:
        """The role of each axis, in order."""
        return {axis: self._role(axis) for axis in self.axes}

    def _role(self, axis: str) -> Role:
        if axis == "pp":
            return Role.TIED if len(self.stages) > 1 else Role.STAGE
        lines = np.moveaxis(self.ranks, self.axes.index(axis), -1)
        role = Role.REPLICA
        for line in lines.reshape(-1, lines.shape[-1]).tolist():
            parts = [self.parts[rank] for rank in line if rank in self.parts]
            if len({part.replica for part in parts}) > 1:
                return Role.SPLIT
            if len({part.team for part in parts}) < len(parts):
                role = Role.PARTIAL
        return role

    @property
    def group(self) -> Hashable:
        """A key that is equal for parameters which right code treats alike."""
        return self.placement, *self.roles.items(), self.expert, self.dtype, self.naming

    def coordinate(self, rank: int) -> dict[str, int]:
        """Return a rank's index along each axis."""
        indices = np.unravel_index(np.argmax(self.ranks == rank), self.ranks.shape)
        return dict(zip(self.axes, map(int, indices), strict=True))

    def axes_between(self, one: int, other: int) -> list[str]:
        """Return the axes along which two ranks differ."""
        here, there = self.coordinate(one), self.coordinate(other)
        return [axis for axis in self.axes if here[axis] != there[axis]]

    def copies(self) -> list[list[int]]:
        """Return, for each shard of the gradient, the ranks that have it."""
        by_replica: dict[Hashable, list[int]] = {}
        for rank in sorted(self.live):
            by_replica.setdefault(self.parts[rank].replica, []).append(rank)
        return list(by_replica.values())
