"""What a check on a recorded step yields."""

from typing import NamedTuple

from clipcheck.core.causes import CauseKind
from clipcheck.core.verdict import Check, CheckName, Verdict
from clipcheck.judge.joining.clippings import Clipping


class StepFinding(NamedTuple):
    """The result of one check on one step."""

    verdict: Verdict
    means: CauseKind | None = None
    """The kind of cause that a failure is, where its message says all. Otherwise the diagnosis searches."""
    clipping: Clipping | None = None
    """The clip that was judged, if one was."""

    @classmethod
    def of(cls, name: CheckName, check: Check, means: CauseKind | None = None) -> "StepFinding":
        """Return the finding of a single check."""
        return cls(Verdict({name: check}), means)
