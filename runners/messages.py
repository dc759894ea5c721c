"""What pools, agents and ranks tell each other, and how a pool reports trouble."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class Muster(NamedTuple):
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
    summary: str
    stack: str
    charged: bool
    """True if the code under test raised, false if the harness did."""


class Excused(NamedTuple):
    """Whether a rank's job has yet to reach the code under test."""

    is_excused: bool


class Pulse(NamedTuple):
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


@dataclass(frozen=True)
class RankState:
    rank: int
    state: Literal["returned", "raised", "died", "waiting", "running"]
    detail: str = ""
    stack: str = ""
    output: str = ""


class HarnessError(RuntimeError):
    """The harness itself failed. Never charged to the code under test."""


class CollectiveMismatch(BaseException):
    """Simulated ranks disagree on a collective. NCCL would raise nothing, so `except Exception` does not catch it."""


class NotSimulated(RuntimeError):
    """The code needs something that real GPUs have and simulated ones lack, so it cannot be judged on them."""


class RanksFailed(Exception):
    """The code under test raised, hung or killed a rank."""

    def __init__(self, status: str, ranks: Iterable[RankState], lead: str = "") -> None:
        self.status = status
        self.ranks = tuple(ranks)
        super().__init__(lead + summarise(self.ranks))

    def raised(self, kind: type[BaseException]) -> str:
        """The message of the first rank that raised that kind of exception, or empty."""
        lead = f"{kind.__name__}: "
        return next((state.detail.removeprefix(lead) for state in self.ranks if state.detail.startswith(lead)), "")


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', 'ranks 0, 2' or 'ranks 0-7'."""
    runs: list[list[int]] = []
    ordered = sorted(set(ranks))
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def summarise(ranks: Iterable[RankState]) -> str:
    """One clause for each set of ranks that met the same end, the likeliest cause first."""
    order = ["died", "raised", "running", "waiting", "returned"]
    groups: dict[tuple[str, str], list[int]] = {}
    for state in sorted(ranks, key=lambda s: (order.index(s.state), s.rank)):
        groups.setdefault((state.state, state.detail), []).append(state.rank)
    return "; ".join(f"{name_ranks(members)} {state} {detail}".rstrip() for (state, detail), members in groups.items())
