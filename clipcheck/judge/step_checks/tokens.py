"""The check that every token counts the same."""

from collections.abc import Iterator

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.recording_format import MEAN_OF_MEANS
from clipcheck.core.remarks import Note, Noted
from clipcheck.core.verdict import BOUNDED, Check, CheckName
from clipcheck.judge.joining.steps import RecordedStep
from clipcheck.judge.step_checks.findings import StepFinding


def check_tokens(step: RecordedStep) -> Iterator[StepFinding]:
    """Fail a mean of means over unequal parts. Other weights that the loss gives its microbatches are its policy."""
    main = step.weighing.main
    if main is None:
        return
    tokens = step.tokens
    if tokens.has_further_terms and tokens.microbatches > 1:
        yield StepFinding.noting(Note(Noted.FURTHER_LOSS_TERMS))
    if tokens.are_even:
        yield StepFinding.of(CheckName.TOKEN_WEIGHTS, Check(BOUNDED))
    elif not main.is_even_but_for(main.is_zero):
        return  # that is the matter of `counted_once`
    elif not tokens.are_read:
        if step.contributions.microbatches * step.contributions.data_ranks > 1:
            yield StepFinding.noting(Note(Noted.LOSS_UNREAD))
    elif not tokens.are_a_mean_of_means:
        yield StepFinding.noting(Note(Noted.LOSS_WEIGHS_TOKENS, numbers=tokens.extremes))
    elif MEAN_OF_MEANS in step.model.recording.settings.policies:
        yield StepFinding.noting(Note(Noted.MEAN_OF_MEANS_DECLARED))
    else:
        lowest, highest = tokens.extremes
        cause = Cause(CauseKind.TOKEN_WEIGHTING, evidence=ev.MeanOfMeans(lowest, highest))
        message = f"tokens weigh from {lowest:.3g} to {highest:.3g} times their mean"
        yield StepFinding.failure(CheckName.TOKEN_WEIGHTS, message, cause)
