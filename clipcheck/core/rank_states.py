"""What can become of a rank, and the exceptions that report it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from clipcheck.core.text import name_ranks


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


def summarise(ranks: Iterable[RankState]) -> str:
    """One clause for each set of ranks that met the same end, the likeliest cause first."""
    order = ["died", "raised", "running", "waiting", "returned"]
    groups: dict[tuple[str, str], list[int]] = {}
    for state in sorted(ranks, key=lambda s: (order.index(s.state), s.rank)):
        groups.setdefault((state.state, state.detail), []).append(state.rank)
    return "; ".join(f"{name_ranks(members)} {state} {detail}".rstrip() for (state, detail), members in groups.items())
