"""Makes up for the probe of a job that ended before it. `rank/probe.py` says what a probe does."""

import dataclasses
import sys

from clipcheck.aligning.records import Instructions
from clipcheck.aligning.trials import TrialRun, Trials
from clipcheck.recording import folders
from clipcheck.recording.judged_job import JudgedJob


def probe_again(trials: Trials, job: TrialRun, judged: JudgedJob) -> bool:
    """Run a job again with its last step as the probe, if it needs one, and return whether it ran.

    That is for a job that has no more steps, or that replays the later ones from a CUDA graph.
    """
    replayed = job.recording.replayed_steps
    steps = len(judged.steps.keys() - set(replayed))
    has_no_more = job.launched.ending.how == "finished" or bool(replayed)
    if judged.probe is not None or not has_no_more or not steps or judged.verdict.failed():
        return False
    is_clip_judged = judged.clip.has_acted and None not in judged.clip.max_norms
    if is_clip_judged and all(tally.is_counted for tally in judged.tallies):
        return False
    name = job.recording.name
    print(f"recording {name} again, with its last step as the probe", file=sys.stderr, flush=True)
    settings = dataclasses.replace(job.settings, steps=steps - 1, keep_weights=False)
    trials.run(job.recording.folder / folders.PROBED, name, job.command, settings, Instructions(probes=True))
    return True
