"""What a check on a recorded step yields."""

from typing import NamedTuple

from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.remarks import Note, Reason
from clipcheck.core.verdict import OUTSIDE, Check, CheckName, Verdict
from clipcheck.judge.joining.clippings import Clipping


class StepFinding(NamedTuple):
    """The result of one check on one step."""

    verdict: Verdict
    means: CauseKind | None = None
    """The kind of cause that a failure is, where its message says all. Otherwise the diagnosis searches."""
    clipping: Clipping | None = None
    """The clip that was judged, if one was."""
    cause: Cause | None = None
    """The cause of a failure, where the check itself has found it."""
    reason: Reason | None = None
    """Why one run cannot tell whether the step is right. A comparison with a reference can."""
    note: Note | None = None

    @classmethod
    def of(cls, name: CheckName, check: Check, means: CauseKind | None = None) -> "StepFinding":
        """Return the finding of a single check."""
        return cls(Verdict({name: check}), means)

    @classmethod
    def failure(cls, name: CheckName, message: str, cause: Cause) -> "StepFinding":
        """Return the finding of a check that fails, and knows why."""
        return cls(Verdict({name: Check(OUTSIDE, message=message, ranks=cause.ranks)}), cause=cause)

    @classmethod
    def not_judged(cls, reason: Reason) -> "StepFinding":
        """Return the finding of a check that could not decide."""
        return cls(Verdict({}), reason=reason)

    @classmethod
    def noting(cls, note: Note) -> "StepFinding":
        """Return something that a check saw, and that fails nothing."""
        return cls(Verdict({}), note=note)
