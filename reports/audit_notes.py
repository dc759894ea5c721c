"""What an audit says of how far its verdict reaches. Its notes are saved as advice, and fail nothing."""

import math
from collections.abc import Mapping, Sequence

from clipcheck.core.disagreements import Difference, Disagreement
from clipcheck.core.expected import Expected
from clipcheck.core.outcome import NotJudged
from clipcheck.core.results import AdviceRecord
from clipcheck.core.text import name_ranks

_DIFFERENCES = {
    Difference.HELD: "is held by only one of",
    Difference.SHAPE: "has different shapes on",
    Difference.GRADIENT: "has a gradient on only one of",
    Difference.VALUES: "holds different values on",
}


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


def disagreement_words(disagreement: Disagreement) -> str:
    """Say how two ranks differ on a parameter."""
    ranks = name_ranks(disagreement.ranks).replace(", ", " and ")
    return f"`{disagreement.param.name}` {_DIFFERENCES[disagreement.difference]} {ranks}"


def cannot_judge(differing: Sequence[Disagreement], has_pp_mesh: bool) -> NotJudged:
    """Say that the true norm is not known, and what would make it known."""
    more = f", and {len(differing) - 1} more parameters differ" if len(differing) > 1 else ""
    sentences = [f"{disagreement_words(differing[0])}{more}.", "Nothing explains that, so the true norm is not known."]
    if not has_pp_mesh:
        sentences.append("If those ranks are different pipeline stages, pass pp_mesh.")
    sentences.append("If they hold different shards or experts, pass facts={name: Facts(split_over=mesh)}.")
    axis = differing[0].param.axes_between(*differing[0].ranks)[0]
    sentences.append(f"If they should be copies, the gradients have not been summed over `{axis}`.")
    return NotJudged("skip", " ".join(sentences))
