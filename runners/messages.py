"""What pools, agents and ranks tell each other."""

from typing import Any, Literal, NamedTuple

from clipcheck.core.rank_states import RankState

AgentRequest = Literal["adopt", "logs", "examine"]
"""A pool asks an agent to take note of its ranks' processes, to send their logs, or to report on each of them."""
Liveness = Literal["dead", "silent", "heard"]
"""During a job, a rank has either closed its connection, sent nothing, or sent a heartbeat or a reply."""
RankReports = dict[int, tuple[int | None, str]]
"""This holds each rank's exit code, which is None while it lives, and its last output."""


class AgentSpec(NamedTuple):
    """Tells an agent which ranks to start."""

    run_id: str
    pool: str | tuple[str, int]
    """The ranks report here: at a Unix socket or, across nodes, a host and port."""
    ranks: int
    node: int
    nodes: int
    store: tuple[str, int] | None
    """The agents of several nodes meet at this address."""
    alike: bool
    """If true, all ranks are forked from one launcher, and so share its hash seed and address space."""


class Done(NamedTuple):
    """A rank sends this when its job has returned."""

    value: Any
    operations: dict[str, int]
    """This counts the operations issued during the job, for each process group that this rank belongs to."""
    damage: str
    """This says what the job broke for later jobs, if anything."""
    patched: str
    """This names the attributes of torch that the job replaced, if any."""
    output: str


class Raised(NamedTuple):
    """A rank sends this when its job has raised an exception."""

    state: RankState
    charged: bool
    """This is true if the code under test raised, and false if the harness did."""
    intact: bool
    """This is true if the job left the rank as it found it: it issued no operation, and nothing is half done."""


class Excused(NamedTuple):
    """A rank sends this to say whether its job has yet to reach the code under test."""

    is_excused: bool


class Heartbeat(NamedTuple):
    """A rank sends this at intervals while its job is taking a while."""

    position: int
    """This changes whenever the main thread moves or issues an operation."""
    collective: str
    """This names the collective that the rank is inside, if any."""
    caller: str
    stack: str
    cpu: float
    starved: float
    """The rank has spent this many seconds of the job ready to run, but without a core."""
    connecting: bool = False
    """This is true while the rank is making a process group."""
