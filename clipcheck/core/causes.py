"""Causes as data. reports/cause_text.py puts them into words."""

import enum
from dataclasses import dataclass
from typing import NamedTuple


class CauseKind(enum.StrEnum):
    """The names in docs/diagnosis.md."""

    NOT_BITWISE = "not-bitwise"
    UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Cause:
    """One reason for a failure."""

    kind: CauseKind
    parameters: tuple[str, ...] = ()
    placement: str = ""
    axes: tuple[str, ...] = ()
    factor: float | None = None
    dtype: str = ""
    exception: str = ""
    ranks: tuple[int, ...] = ()


class Diagnosis(NamedTuple):
    """All the causes that were found for one case, the gravest first."""

    causes: tuple[Cause, ...] = ()
    error: str = ""
    """The traceback, if the search for causes itself failed. The verdict stands all the same."""
