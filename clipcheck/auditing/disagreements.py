"""What to make of ranks that should hold the same gradient, and do not."""

from collections.abc import Sequence

from clipcheck.auditing.job_layout import Difference, Disagreement
from clipcheck.auditing.synced import Synced
from clipcheck.core.causes import Diagnosis
from clipcheck.core.outcome import Judged, NotJudged
from clipcheck.core.text import name_ranks
from clipcheck.core.verdict import Check, CheckName, Grade, Verdict
from clipcheck.diagnosis.gradients import never_summed

_DIFFERENCE_WORDS = {
    Difference.HELD: "is held by only one of",
    Difference.SHAPE: "has different shapes on",
    Difference.GRADIENT: "has a gradient on only one of",
    Difference.VALUES: "holds different values on",
}


def _in_words(disagreement: Disagreement) -> str:
    ranks = name_ranks(disagreement.ranks).replace(", ", " and ")
    return f"`{disagreement.param.name}` {_DIFFERENCE_WORDS[disagreement.difference]} {ranks}"


def as_never_summed(differing: Sequence[Disagreement], synced: Synced | None) -> Judged | None:
    """Fail copies that differ, where a placement calls them copies or the reference shows them to be terms."""
    unsummed = []
    for disagreement in differing:
        param, axes = disagreement.param, disagreement.param.axes_between(*disagreement.ranks)
        is_declared = not param.placement.plain and len(axes) == 1 and axes[0] in param.placement.axes
        if is_declared or (synced is not None and synced.adds_up(param.name)):
            unsummed.append(disagreement)
    if not unsummed:
        return None
    check = Check(Grade.OUTSIDE, message=f"{_in_words(unsummed[0])}; copies should be equal", ranks=unsummed[0].ranks)
    axes_by_name = {param.name: param.axes_between(*ranks)[:1] for param, ranks, _ in unsummed}
    causes = never_summed(axes_by_name, [disagreement.param for disagreement in unsummed])
    return Judged(Verdict({CheckName.SYNCED: check}), None, Diagnosis(tuple(causes)))


def cannot_judge(differing: Sequence[Disagreement], has_pp_mesh: bool) -> NotJudged:
    """Say that the true norm is not known, and what would make it known."""
    more = f", and {len(differing) - 1} more parameters differ" if len(differing) > 1 else ""
    sentences = [f"{_in_words(differing[0])}{more}.", "Nothing explains that, so the true norm is not known."]
    if not has_pp_mesh:
        sentences.append("If those ranks are different pipeline stages, pass pp_mesh.")
    sentences.append("If they hold different shards or experts, pass facts={name: Facts(split_over=mesh)}.")
    axis = differing[0].param.axes_between(*differing[0].ranks)[0]
    sentences.append(f"If they should be copies, the gradients have not been summed over `{axis}`.")
    return NotJudged("skip", " ".join(sentences))
