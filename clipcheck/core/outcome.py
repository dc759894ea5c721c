"""What became of one case or audit, before it is written as a result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from clipcheck.core.advice import Advice
from clipcheck.core.causes import Diagnosis
from clipcheck.core.observation import Observation
from clipcheck.core.rank_states import RanksFailed
from clipcheck.core.results import GradientRecord
from clipcheck.core.verdict import Check, CheckName, Verdict


class NotJudged(NamedTuple):
    """The case is outside the implementation's contract, or cannot be judged here."""

    status: Literal["unsupported", "skip"]
    reason: str
    needs_gpus: int = 0
    """How many GPUs the case needs, if there are too few."""
    unlock: str = ""
    """What would get the case judged."""


class Comparison(NamedTuple):
    """One check of a first training step against one device."""

    check: Check | None
    """None for values that are only shown."""
    values: Sequence[float | None] = ()
    expected: float | None = None


class StepSummary(NamedTuple):
    """The norm and loss of one training step, beside one device's."""

    norm: float | None
    loss: float
    expected_norm: float
    expected_loss: float
    logged: Sequence[float | None] = ()
    """What each rank would log."""


class WholeFigures(NamedTuple):
    """What a report needs to compare one layout with another."""

    before: Sequence[GradientRecord] = ()
    after: Sequence[GradientRecord] = ()
    coefficient: float | None = None


@dataclass(frozen=True)
class Judged:
    """The checks were made."""

    verdict: Verdict
    shown: Observation | None
    """The call whose values the result shows. None if the clip was never called."""
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    output: Mapping[int, str] = field(default_factory=dict)
    """What each rank printed."""
    first_step: Mapping[CheckName, Comparison] = field(default_factory=dict)
    steps: Sequence[StepSummary] = ()
    advice: Sequence[Advice] = ()
    calls: Sequence[tuple[Observation, Verdict]] = ()
    """Every call or step, each with its own verdict."""
    wholes: WholeFigures = field(default_factory=WholeFigures)


@dataclass(frozen=True)
class Broken:
    """A rank raised, hung or died, so nothing could be checked."""

    failure: RanksFailed
    diagnosis: Diagnosis


Outcome = NotJudged | Judged | Broken
