"""What an audit says of how far its verdict reaches. Notes are saved as advice, and fail nothing."""

import math
from collections.abc import Mapping

from clipcheck.core.expected import Expected
from clipcheck.core.results import AdviceRecord


def _note(kind: str, title: str, sentence: str) -> AdviceRecord:
    return AdviceRecord(kind=kind, title=title, sentence=sentence)


NO_CLIP = _note("no-clip", "No clip was judged", "No clip was given, so only the gradients were judged.")
UNEQUAL_COPIES = _note(
    "unequal-copies",
    "Copies differ by rounding",
    "Copies of some gradients differ by rounding before the clip, so ranks need not agree bit for bit.",
)
AT_MAX_NORM = _note(
    "already-clipped",
    "The gradients are already clipped",
    "The norm equals max_norm, so the gradients seem to be already clipped. Call the audit before the job's own clip.",
)
UNNAMED_AXIS = _note(
    "unnamed-axis",
    "An axis has no name",
    "No mesh of a parameter has a name for some of the ranks, so they lie along `unnamed`. Pass mesh= to name them.",
)


def stand_ins(expected: Expected, norms: Mapping[str, float], max_norm: float) -> AdviceRecord:
    """Say why the job's own gradients were not enough."""
    zeros = [name for name, norm in norms.items() if norm == 0]
    if not math.isfinite(expected.norm):
        why = f"The norm of the job's gradients is {expected.norm}"
    elif expected.norm == 0:
        why = "All the job's gradients are zero"
    elif zeros:
        why = f"The gradient of `{zeros[0]}` is zero"
        if len(zeros) > 1:
            why += f", as are {len(zeros) - 1} more"
    else:
        why = f"The norm of the job's gradients, {expected.norm:.6g}, is not clearly above max_norm"
    sentence = (
        f"{why}, so clipping was judged in a second call, on finite stand-in gradients with max_norm {max_norm:g}."
    )
    return _note("stand-ins", "Judged on stand-in gradients", sentence)


def loss_scale(scale: float, was_given: bool) -> AdviceRecord:
    """Say that the figures are those of unscaled gradients."""
    sentence = f"The gradients carry a loss scale of {scale:g}, and every figure here is without it."
    if not was_given:
        sentence = f"The clip unscales through a GradScaler, which was put back as it was. {sentence}"
    return _note("loss-scale", "The loss is scaled", sentence)


def sixteen_bits(dtype: str, rtol: float) -> AdviceRecord:
    """Say how wide the comparison with the reference was."""
    sentence = (
        f"The job computes in {dtype}, so each gradient may be {rtol:.1%} from the reference's, "
        "and a smaller fault could hide. Audit in fp32 too."
    )
    return _note("mixed-precision", "The reference was compared in 16 bits", sentence)
