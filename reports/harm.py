"""Ranks failures by the harm that they would do in a real job."""

import enum

from clipcheck.core.causes import CauseKind
from clipcheck.core.results import RECORDED, Result
from clipcheck.core.verdict import BOUNDED, CheckName


class Harm(enum.IntEnum):
    """The worst comes first: the longer a fault can go unnoticed, the more it costs."""

    TRAINING = enum.auto()
    HANG = enum.auto()
    MISMATCH = enum.auto()
    """Gloo aborts on a mismatched collective, but NCCL may hang or go on."""
    SOME_RANKS_RAISE = enum.auto()
    """The other ranks wait for them, until something ends the job."""
    LOGGED = enum.auto()
    CRASH = enum.auto()
    """It is noticed at once, but leaves no traceback."""
    ALL_RANKS_RAISE = enum.auto()
    LAST_BITS = enum.auto()

    @property
    def words(self) -> str:
        """Return the rank as every view says it."""
        return _WORDS[self]


_WORDS = {
    Harm.TRAINING: "training silently changed",
    Harm.HANG: "a hang",
    Harm.MISMATCH: "a hang or a wrong value under NCCL",
    Harm.SOME_RANKS_RAISE: "an error on some ranks",
    Harm.LOGGED: "only the logged number wrong",
    Harm.CRASH: "a crash",
    Harm.ALL_RANKS_RAISE: "an error on all ranks",
    Harm.LAST_BITS: "only the last bits differ",
}
_BY_CAUSE: dict[str, Harm] = {
    CauseKind.MISMATCHED_COLLECTIVE: Harm.MISMATCH,
    CauseKind.LOCAL_LOGGED: Harm.LOGGED,
    CauseKind.NOT_BITWISE: Harm.LAST_BITS,
    CauseKind.UNREPEATABLE: Harm.LAST_BITS,
}
_ON_THE_NUMBER = {CheckName.NORM, CheckName.LOGGED, CheckName.RANKS_AGREE}
_COMPARISONS = {CheckName.PARITY, CheckName.REPEATABLE}
"""These fail along with whichever other check does, so they say nothing more of the harm."""


def harm_of(result: Result) -> Harm:
    """Return the harm of a failure's `cause`, going by what was seen in that case."""
    if result.status == "hang":
        return Harm.HANG
    if result.cause in _BY_CAUSE:
        return _BY_CAUSE[result.cause]
    if result.status == "crash":
        return Harm.CRASH
    has_survivors = any(rank.state != "raised" for rank in result.ranks)
    if result.cause == CauseKind.RAISES_UNEVENLY or (result.status == "error" and has_survivors):
        return Harm.SOME_RANKS_RAISE
    if result.status == "error":
        return Harm.ALL_RANKS_RAISE
    outside = {name for name in result.failed if result.check(name).grade != BOUNDED} - _COMPARISONS
    is_only_logged = outside and outside <= _ON_THE_NUMBER and not _scales_by_its_own_norm(result)
    return Harm.LOGGED if is_only_logged else Harm.TRAINING


def _scales_by_its_own_norm(result: Result) -> bool:
    """A job's norm is judged more tightly than its factor on 16-bit gradients, which may follow it within its bound."""
    expected = result.expected
    if result.suite != RECORDED or expected is None or not (expected.max_norm and expected.coefficient):
        return False
    for norm, factor in zip(result.norms, result.coefficients, strict=False):
        if norm and factor and abs(factor - expected.max_norm / norm) < abs(factor - expected.coefficient) / 2:
            return True
    return False
