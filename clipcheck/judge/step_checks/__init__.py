"""The checks on one step of a recorded job that need no reference.

A check is a pure function that takes a `RecordedStep` and yields `StepFinding`s. To add one, write it in a file here,
and list it in `CHECKS`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import numpy as np

from clipcheck.core.causes import CauseKind
from clipcheck.core.verdict import Verdict
from clipcheck.judge.calls import merge
from clipcheck.judge.joining.steps import RecordedStep
from clipcheck.judge.step_checks import clips, counting, factors, late_clip, nonfinite, replicas, tokens, updates
from clipcheck.judge.step_checks.findings import StepFinding

CHECKS: list[Callable[[RecordedStep], Iterable[StepFinding]]] = [
    replicas.check_gradients,
    replicas.check_missing_gradients,
    replicas.check_initial_weights,
    replicas.check_consumed_gradients,
    counting.check_counting,
    nonfinite.check_overflow,
    nonfinite.check_ruined_weights,
    factors.check_factors,
    tokens.check_tokens,
    late_clip.check_late_clip,
    clips.check_clips,
    updates.check_reduction_inside,
    updates.check_shards_move_alike,
]
"""In the order in which their causes are listed. A step that some rank skipped has only `check_skipping`."""
PROBE_CHECKS = [
    counting.check_early_clips,
    late_clip.check_late_clip,
    clips.check_clips,
    updates.check_shards_move_alike,
]
"""The probe's gradients are not the job's own, so it is asked only what a clip did with them."""


class CheckedStep:
    """A step, with what every check found."""

    def __init__(self, step: RecordedStep) -> None:
        self.step = step
        checks = [nonfinite.check_skipping] if step.skipping else PROBE_CHECKS if step.is_probe else CHECKS
        self.findings = [finding for check in checks for finding in check(step)]
        self.clippings = [finding.clipping for finding in self.findings if finding.clipping]
        self.reasons = [finding.reason for finding in self.findings if finding.reason]
        self.notes = [finding.note for finding in self.findings if finding.note]
        failures = [finding for finding in self.findings if finding.verdict.failed()]
        self.wrong_clipping = next((finding.clipping for finding in failures if finding.clipping), None)
        self.other_failures = [finding for finding in failures if not finding.clipping]
        """Those that lie outside the clip."""
        self.shown_clipping = self.wrong_clipping or next(iter(self.clippings), None)

        verdicts = [finding.verdict for finding in self.findings]
        shown = [finding.verdict for finding in self.findings if finding.clipping is self.shown_clipping]
        self.verdict = dataclasses.replace(shown[0], checks=merge(verdicts)[0].checks) if shown else Verdict({})

    @property
    def starts_apart(self) -> bool:
        """Whether replicas of a weight differ before the first update."""
        return any(finding.means is CauseKind.WEIGHTS_DIFFER for finding in self.other_failures)

    @functools.cached_property
    def unclipped(self) -> np.ndarray:
        """Whether each parameter has a gradient that the step's clips are not given. Without a clip, none counts."""
        if not self.clippings:
            return np.zeros(len(self.step.model.params), bool)
        is_clipped = np.any([clipping.members for clipping in self.clippings], axis=0)
        return (self.step.consumed.wholes.norm > 0) & ~is_clipped
