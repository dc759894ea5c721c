"""The sentences about the parts of a training step other than the clip."""

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.text import by_value
from clipcheck.reports.cause_text.phrases import no_known_cause, number, some

_MOST_MATCHES = 3
_HINTS = {
    "": "",
    "routing": (
        "The model routes its tokens. An auxiliary loss that each rank or microbatch computes over its own tokens "
        "gives such differences, and so does a limit on the capacity of experts."
    ),
    "rounding": "Rounding can give differences this small in a sensitive model. `clipcheck parity` measures that.",
}


def sentence(cause: Cause, evidence: ev.StepEvidence) -> str:
    """Return what is wrong with the step."""
    match evidence:
        case ev.OffBy():
            return _off_by(cause, evidence)
        case ev.LossScales(values):
            return f"Ranks disagree on an overflow: the loss scale is {by_value(values)}."
        case ev.Dropped(microbatches, total):
            numbers = ", ".join(str(index + 1) for index in microbatches)
            return f"The gradients hold nothing of microbatch {numbers} of {total}."
        case ev.TokenWeights(lowest, highest):
            return (
                "The loss is averaged over each rank's and microbatch's own tokens, not over all: "
                f"tokens weigh from {lowest:.3g} to {highest:.3g} times what is expected."
            )
        case ev.NotCleared():
            return "Gradients are not cleared: each step's include those of the step before."
        case ev.EarlierNorm(step, earlier, value, expected):
            stale = f"Step {step + 1} returns the norm of step {earlier + 1}"
            return f"{stale}, {number(value)}; expected {number(expected)}."
        case ev.UnclippedUpdate():
            return "The update is made with gradients that were not clipped."
        case ev.StepDiffers(step, message):
            return no_known_cause(f"step {step + 1}: {message}")
        case ev.ReferenceDiffers(message, fits_16_bits):
            hint = "Check that the reference had the same weights and global batch, and that dropout is off"
            if fits_16_bits:
                hint = "Differences this small also come from computing in 16 bits or TF32; if so, pass rtol=0.06"
            return no_known_cause(f"{message}. {hint}")
        case ev.RunsDiffer(message, "early-clips"):
            return f"It clips before the last backward pass of a step, while the gradients are incomplete: {message}."
        case ev.RunsDiffer(message, hint):
            return f"{no_known_cause(message)} {_HINTS[hint]}".rstrip()
        case ev.OtherCoefficient(lowest, highest, expected):
            return _other_coefficient(cause, lowest, highest, expected)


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
    factor = cause.factor or 0.0
    is_fraction = 0 < abs(factor) < 1
    whole = number(1 / factor if is_fraction else factor)
    which = "Every gradient is" if evidence.is_every_parameter else f"The gradients of {some(cause.parameters)} are"
    text = f"{which} {f'1/{whole}' if is_fraction else whole} times what {evidence.against} gives"
    text += ", before any clipping."
    if evidence.matches:
        products = [" × ".join(map(_divisor, match)) for match in evidence.matches[:_MOST_MATCHES]]
        text += f" {whole} is {', or '.join(products)}."
    return text


def _divisor(divisor: ev.Divisor) -> str:
    if divisor.of == "axis":
        return f"the size of `{divisor.axis}`"
    return "the number of microbatches" if divisor.of == "microbatches" else "the loss scale"
