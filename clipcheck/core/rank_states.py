"""What can become of a rank, and the exceptions that report it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from clipcheck.core.secrets import masked
from clipcheck.core.text import name_ranks

FailureStatus = Literal["error", "hang", "crash"]

_LONGEST_DETAIL = 300


@dataclass(frozen=True)
class RankState:
    """What one rank was doing, or how it had ended, when a job failed. Its texts are kept without secrets."""

    rank: int
    state: Literal["returned", "raised", "died", "waiting", "running"]
    detail: str = ""
    """The words that follow the state in a summary. They are for display only."""
    stack: str = ""
    output: str = ""
    exception: str = ""
    """For a rank that raised, this is the name of the exception's type."""
    message: str = ""
    """For a rank that raised, this is the first line of the exception's text, cut where `detail` is cut."""

    def __post_init__(self) -> None:
        for name in ("detail", "stack", "output", "message"):
            object.__setattr__(self, name, masked(getattr(self, name)))


def raised_state(rank: int, error: BaseException, stack: str = "") -> RankState:
    """Return the state of a rank that raised `error`. Its detail reads "ValueError: the first line"."""
    exception = type(error).__name__
    lead = f"{exception}: "
    detail = f"{lead}{masked(str(error).strip())}".splitlines()[0].rstrip(": ")[:_LONGEST_DETAIL]
    return RankState(rank, "raised", detail, stack, exception=exception, message=detail[len(lead) :])


class HarnessError(RuntimeError):
    """The harness itself failed. This is never charged to the code under test."""


class CollectiveMismatch(BaseException):
    """Simulated ranks disagree on a collective. NCCL would raise nothing, so `except Exception` does not catch it."""


class NotSimulated(RuntimeError):
    """The code needs something that real GPUs have and simulated ones lack, so it cannot be judged on them."""


class RanksFailed(Exception):
    """The code under test raised, hung or killed a rank."""

    def __init__(self, status: FailureStatus, ranks: Iterable[RankState], lead: str = "") -> None:
        self.status: FailureStatus = status
        self.ranks = tuple(ranks)
        super().__init__(lead + summarise(self.ranks))

    def raised(self, kind: type[BaseException]) -> str:
        """Return the first message among the ranks that raised that type of exception, or an empty string."""
        return next((state.message for state in self.ranks if state.exception == kind.__name__ and state.message), "")


def summarise(ranks: Iterable[RankState]) -> str:
    """Return one clause for each set of ranks that ended in the same way, with the likeliest cause first."""
    order = ["died", "raised", "running", "waiting", "returned"]
    groups: dict[tuple[str, str], list[int]] = {}
    for state in sorted(ranks, key=lambda s: (order.index(s.state), s.rank)):
        groups.setdefault((state.state, state.detail), []).append(state.rank)
    return "; ".join(f"{name_ranks(members)} {state} {detail}".rstrip() for (state, detail), members in groups.items())
