"""What `check` and `parity` share: both try a job for a few steps, and throw the run away."""

import sys
from collections.abc import Sequence

from clipcheck.recording.coverage import not_judged_reasons
from clipcheck.recording.judged_job import JudgedJob
from clipcheck.recording.launching import Launched

RECORDINGS = "recordings"
"""The recordings are kept in this folder of the report's."""
_MORE_STEPS = 12


def say(text: str) -> None:
    """Show what the command is doing."""
    print(text, file=sys.stderr, flush=True)


def more_steps(jobs: Sequence[JudgedJob]) -> int | None:
    """Return how many steps would show what the first did not, if a few more would.

    Layers that start from zeros pass no gradient back at first, and an epoch may be about to end in a short window.
    """
    has_steps_left = all(ending and ending.how == "stopped" for job in jobs for ending in job.recording.endings)
    if not has_steps_left or any(job.verdict.failed() for job in jobs):
        return None
    if any(job.always_zero for job in jobs if not job.is_reference):
        say(f"Some gradients were zero in every step. Trying {_MORE_STEPS} steps.")
        return _MORE_STEPS
    near = [step for job in jobs if (step := job.recording.unseen_short_window) and step <= _MORE_STEPS]
    if near:
        say(f"An epoch ends in a short window. Trying {max(near)} steps.")
    return max(near, default=None)


def is_unfinished(job: JudgedJob, launched: Launched) -> bool:
    """Return whether the end of a job's output may say why it was not judged."""
    is_short = len(job.recording.steps) < (job.recording.settings.steps or 0)
    return not launched.ending.is_orderly or (is_short and bool(not_judged_reasons(job)))
