"""Makes up for the probe of a job that ended before it. `rank/probe.py` says what a probe does."""

import dataclasses
import sys

from clipcheck.aligning.records import Instructions
from clipcheck.aligning.trials import TrialRun, Trials
from clipcheck.recording import folders
from clipcheck.recording.judged_job import JudgedJob


def probe_again(trials: Trials, job: TrialRun, judged: JudgedJob) -> bool:
    """Run a job that has no more steps again, with its last as the probe, if it needs one. Return whether it ran."""
    steps = len(judged.steps)
    if judged.probe is not None or job.launched.ending.how != "finished" or not steps or judged.verdict.failed():
        return False
    is_clip_judged = judged.clip.has_acted and None not in judged.clip.max_norms
    if is_clip_judged and all(tally.is_counted for tally in judged.tallies):
        return False
    name = job.recording.name
    print(f"recording {name} again, with its last step as the probe", file=sys.stderr, flush=True)
    settings = dataclasses.replace(job.settings, steps=steps - 1, keep_weights=False)
    trials.run(job.recording.folder / folders.PROBED, name, job.command, settings, Instructions(probes=True))
    return True
