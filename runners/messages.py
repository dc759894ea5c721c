"""What pools, agents and ranks tell each other."""

from typing import Any, NamedTuple

from clipcheck.core.rank_states import RankState


class AgentSpec(NamedTuple):
    """What an agent is told to start."""

    run_id: str
    pool: str | tuple[str, int]
    """Where the ranks report: a Unix socket or, across nodes, a host and port."""
    ranks: int
    node: int
    nodes: int
    store: tuple[str, int] | None
    """Where the agents of several nodes meet."""
    alike: bool
    """Whether all ranks are forked from one launcher, and so share its hash seed and address space."""


class Done(NamedTuple):
    value: Any
    operations: dict[str, int]
    """Operations issued during the job, for each process group that this rank belongs to."""
    damage: str
    """What the job broke for later jobs, or empty."""
    patched: str
    """Attributes of torch that the job replaced, or empty."""
    output: str


class Raised(NamedTuple):
    state: RankState
    charged: bool
    """True if the code under test raised, false if the harness did."""


class Excused(NamedTuple):
    """Whether a rank's job has yet to reach the code under test."""

    is_excused: bool


class Heartbeat(NamedTuple):
    """A sign of life from a rank whose job is taking a while."""

    position: int
    """Changes whenever the main thread moves or issues an operation."""
    collective: str
    """The collective that the rank is inside, or empty."""
    caller: str
    stack: str
    cpu: float
    starved: float
    """Seconds of this job that the rank spent ready to run, but without a core."""
    connecting: bool = False
    """Whether the rank is making a process group."""
