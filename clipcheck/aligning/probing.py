"""Makes a clip act that has not: the job runs for one more step, with a loss so large that any clip must."""

import dataclasses
import math
import sys

from clipcheck.aligning.records import Instructions
from clipcheck.aligning.trials import TrialRun, Trials
from clipcheck.recording import folders
from clipcheck.recording.judged_job import JudgedJob

_ABOVE_THE_LIMIT = 4
_ABOVE_ANY_LIMIT = {"fp16": 2.0**8}
"""The norm for a clip whose limit is not known, where the job's precision does not allow the usual one."""
_USUALLY_ABOVE_ANY_LIMIT = 2.0**16
_MOST_STEPS = 64
"""A GradScaler may skip some before the first that counts."""


def _loss_factor(job: JudgedJob, max_norms: set[float | None]) -> float:
    """A power of two changes no rounding."""
    assert job.shown is not None and job.first_outline is not None
    wanted = _ABOVE_ANY_LIMIT.get(job.shown.step.precision.dtype, _USUALLY_ABOVE_ANY_LIMIT)
    norm = job.first_outline.true_norm
    if max_norms and None not in max_norms:
        wanted = _ABOVE_THE_LIMIT * max(filter(None, max_norms), default=1.0)
        norm = min((clipping.expected.norm or norm for clipping in job.shown.clippings), default=norm)
    return 2.0 ** min(max(math.ceil(math.log2(wanted / norm)), 2), 48)


def probe(trials: Trials, job: TrialRun, judged: JudgedJob, reference: TrialRun, following: Instructions) -> None:
    """Record that step inside the job's folder. The reference makes it too, unless it has the same known limit."""
    assert judged.reference is not None
    first, ours, theirs = judged.first_outline, judged.clip, judged.reference.clip
    if first is None or not 0 < first.true_norm < math.inf:
        return
    factor = _loss_factor(judged, ours.max_norms | theirs.max_norms)
    folder = job.recording.folder / folders.PROBED

    def run(run: TrialRun, instructions: Instructions, is_reference: bool) -> TrialRun:
        name = run.recording.name
        print(
            f"recording {name} again, with its loss × {factor:g} so that a clip must act", file=sys.stderr, flush=True
        )
        factors = {step: factor * instructions.loss_factors.get(step, 1.0) for step in range(1, _MOST_STEPS)}
        return trials.run(
            folder / folders.FOLLOWING if is_reference else folder,
            name,
            run.command,
            dataclasses.replace(run.settings, steps=1, keep_weights=False),
            dataclasses.replace(instructions, loss_factors=factors, loss_scales={}),
        )

    probed = run(job, Instructions(turns_dropout_off=True), is_reference=False)
    history = JudgedJob(probed.recording, judged.reference, is_probe=True).clip
    has_same_known_limit = history.max_norms == theirs.max_norms and None not in history.max_norms
    if probed.recording.steps and not has_same_known_limit and (history.has_acted or theirs.is_seen):
        run(reference, following, is_reference=True)
        folders.note_further_runs(folder, probed.launched.ending)
