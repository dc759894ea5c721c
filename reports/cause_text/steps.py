"""The sentences about the parts of a training step other than the clip."""

from collections.abc import Sequence

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.text import by_value, name_ranks
from clipcheck.reports.cause_text.phrases import (
    axis_name,
    capitalised,
    listed,
    microbatches_in_words,
    no_known_cause,
    number,
    some,
)

_MOST_MATCHES = 3
_HINTS = {
    "": "",
    "routing": (
        "The model routes its tokens. An auxiliary loss that each rank or microbatch computes over its own tokens "
        "gives such differences, and so does a limit on the capacity of experts."
    ),
    "rounding": "Rounding can give differences this small in a sensitive model. `clipcheck parity` measures that.",
    "accumulation": (
        "The runs have different numbers of microbatches. A term of the loss that is not divided by that number gives "
        "such differences."
    ),
    "other-inputs": "Check that the reference had the same weights and global batch, and that dropout is off.",
    "16-bits": "Differences this small also come from computing in 16 bits or TF32; if so, pass rtol=0.06.",
}
_OWN_OPTIMIZER = (
    "The clipped gradients are right. If the optimizer is not the one that `job.optimizer` describes, "
    "declare `own_optimizer = True`."
)
_MEANS = {
    "tokens": "the mean over all tokens",
    "microbatches": "a mean of microbatch means",
    "global-microbatches": "a mean of microbatch means, each taken over all ranks",
    "ranks": "a mean of the ranks' means",
}
_IN_16_BITS = {
    "microbatches": "Gradients are added up over microbatches in 16 bits, which loses a small term beside a large one",
    "ranks": "Gradients are rounded to 16 bits in the sum over ranks, although the job asks for fp32 there",
    "clip": "The gradients are exact, but the result is off as if the norm or the scaling were kept in 16 bits",
}
_DIVISORS = {
    "microbatches": "the number of microbatches",
    "loss-scale": "the loss scale",
    "scale-change": "the change of the loss scale at the end of this step, as if the new scale were divided out",
    "earlier-scale-change": "the change of the loss scale in the step before",
    "short-window": "the usual number of microbatches over this step's",
}


def sentence(cause: Cause, evidence: ev.StepEvidence) -> str:
    """Return what is wrong with the step."""
    match evidence:
        case ev.OffBy():
            return _off_by(cause, evidence)
        case ev.LossScales(values):
            return f"Ranks disagree on an overflow: the loss scale is {by_value(values)}."
        case ev.Dropped(microbatches, total):
            which = f" of {some(cause.parameters)}" if cause.parameters else ""
            where = f" on {name_ranks(cause.ranks)}" if cause.ranks else ""
            return f"The gradients{which} hold nothing of {microbatches_in_words(microbatches, total)}{where}."
        case ev.TokenWeights():
            return _token_weights(evidence)
        case ev.MicrobatchWeights(weights):
            counts = listed([f"{weight:.3g}" for weight in weights], most=len(weights))
            return f"The microbatches count {counts} times in the gradients, where each should count once."
        case ev.PartWeights(lowest, highest):
            return (
                f"The microbatches of the ranks count from {lowest:.3g} to {highest:.3g} times in the gradients, "
                "where each should count once."
            )
        case ev.NotCleared() if cause.parameters:
            return f"The gradients of {some(cause.parameters)} are not cleared: they include those of the step before."
        case ev.NotCleared():
            return "Gradients are not cleared: each step's include those of the step before."
        case ev.NoRecovery():
            return (
                "The step after a skipped one is not finite either, as when a skipped step's gradients are not cleared."
            )
        case ev.NoTokens():
            return (
                "The gradients are not finite, though one device's are. Some rank or microbatch has no valid token, "
                "so a mean over its own tokens divides by zero."
            )
        case ev.ZeroNorm():
            return "All gradients are zero, and the step makes the weights non-finite, as dividing by their norm would."
        case ev.NeedlessSkip(step, norm):
            return f"Step {step + 1} moves no weight, as if it were skipped, though its norm is finite: {number(norm)}."
        case ev.SkipLeavesTraces():
            return (
                "The step after a skipped one has the right norm and another update, as when the skipped step "
                "changes the optimizer's state, such as Adam's count of steps."
            )
        case ev.OtherSchedule():
            return _schedule(evidence)
        case ev.KeptIn16Bits(what, message):
            return f"{_IN_16_BITS[what]}: {message}."
        case ev.EarlierNorm(step, earlier, value, expected, clips_by_it):
            stale = f"Step {step + 1} {'clips by' if clips_by_it else 'returns'} the norm of step {earlier + 1}"
            return f"{stale}, {number(value)}; expected {number(expected)}."
        case ev.UnclippedUpdate():
            return "The update is made with gradients that were not clipped."
        case ev.StepDiffers(step, message, check, is_optimizer):
            text = no_known_cause(f"`{check}` fails in step {step + 1}: {message}")
            return f"{text} {_OWN_OPTIMIZER}" if is_optimizer else text
        case ev.RunsDiffer(error, hint):
            how = "are not finite, and the reference's are"
            if error is not None:
                how = f"differ from the reference's by up to {error:.2g} of their norm"
            seen = f"the gradients of {some(cause.parameters)} {how}"
            if hint == "early-clips":
                return f"It clips before the last backward pass of a step, while the gradients are incomplete: {seen}."
            return f"{no_known_cause(seen)} {_HINTS[hint]}".rstrip()
        case ev.UnsummedShards():
            return (
                f"A gradient is never summed over the ranks: the shards of {some(cause.parameters)} hold only their "
                "own rank's samples, as if a reduce-scatter were missing."
            )
        case ev.OtherCoefficient(lowest, highest, expected):
            return _other_coefficient(cause, lowest, highest, expected)


def _token_weights(evidence: ev.TokenWeights) -> str:
    weights = f"tokens weigh from {evidence.lowest:.3g} to {evidence.highest:.3g} times what is expected."
    if not evidence.means:
        return f"The loss is averaged over each rank's and microbatch's own tokens, not over all: {weights}"
    values = " or ".join(f'"{mean}"' for mean in evidence.means)
    return (
        f"The loss is {_MEANS[evidence.means[0]]}, not {_MEANS[evidence.declared]}: {weights} "
        f"If that is meant, declare `loss_mean` as {values}."
    )


def _schedule(evidence: ev.OtherSchedule) -> str:
    step = f"step {evidence.step + 1}, which {'overflows' if evidence.overflowed else 'does not overflow'}"
    seen = f"In {step}, the loss scale goes from {number(evidence.used)} to {number(evidence.following)}"
    if evidence.expected is None:
        return f"{seen}, which no schedule allows."
    return (
        f"The updates are right, but the loss scale's schedule is not GradScaler's. {seen}, and GradScaler's to "
        f'{number(evidence.expected)}. If that is meant, declare `loss_scale_schedule = "own"`.'
    )


def _other_coefficient(cause: Cause, lowest: float, highest: float, expected: float) -> str:
    lead = "The gradients are the reference's before the clip"
    if cause.kind is CauseKind.NOT_SCALED:
        return f"{lead}, but are not scaled. The reference scales them by {number(expected)}."
    if cause.kind is CauseKind.THRESHOLD:
        return (
            f"{lead}, but are scaled by {number(lowest)}, and the reference's by {number(expected)}. "
            "So max_norm, the type of norm or the norm itself differs."
        )
    factors = number(lowest) if number(lowest) == number(highest) else f"{number(lowest)} to {number(highest)}"
    return (
        f"{lead}, but those of {some(cause.parameters)} are scaled by {factors}, and the reference's by "
        f"{number(expected)}. So they are clipped in other groups."
    )


def _off_by(cause: Cause, evidence: ev.OffBy) -> str:
    which = "every gradient is" if evidence.is_every_parameter else f"the gradients of {some(cause.parameters)} are"
    when = f"in step {evidence.step + 1}, " if evidence.step else ""
    text = f"{when}{which} {multiple(cause)} times what {evidence.against} gives, before any clipping."
    return capitalised(text) + what_matches(cause, evidence.matches)


def multiple(cause: Cause) -> str:
    """Return a cause's factor as words such as '3' or '1/3'."""
    factor = cause.factor or 0.0
    return f"1/{number(1 / factor)}" if 0 < abs(factor) < 1 else number(factor)


def what_matches(cause: Cause, matches: Sequence[Sequence[ev.Divisor]]) -> str:
    """Return a further sentence that says which numbers of the step give a cause's factor, if any do."""
    products = [" × ".join(map(_divisor, match)) for match in matches[:_MOST_MATCHES]]
    return f" {multiple(cause).removeprefix('1/')} is {', or '.join(products)}." if products else ""


def _divisor(divisor: ev.Divisor) -> str:
    return f"the size of {axis_name(divisor.axis)}" if divisor.of == "axis" else _DIVISORS[divisor.of]
