"""What a user says of a job's plain tensors: where their shards lie, and what they are called in other runs."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class DeclaredShard:
    """The user says that plain tensors with these names are split along a dim, over an axis."""

    names: str
    dim: int
    axis: str
    length: int | None = None
    """The whole length of the dim. It is needed only if the shards are of unequal sizes."""
    fused: int = 1
    """How many tensors lie side by side along the dim, each split by itself, as in a fused query, key and value."""


@dataclass(frozen=True)
class Rename:
    """The user says what some parameters are called in other runs."""

    pattern: str
    to: str
    where: dict[str, int] = field(default_factory=dict)
    """It applies only to the ranks that have these indices along these axes."""


@dataclass(frozen=True)
class Declarations:
    """What the user says of a job, in a file that `--declare` names."""

    mesh: dict[str, int] = field(default_factory=dict)
    shard: tuple[DeclaredShard, ...] = ()
    rename: tuple[Rename, ...] = ()
