"""What to make of ranks that should hold the same gradient, and do not."""

from collections.abc import Sequence

from clipcheck.auditing.job_layout import Difference, Disagreement
from clipcheck.auditing.synced import Synced
from clipcheck.core.causes import Diagnosis
from clipcheck.core.outcome import Judged, NotJudged
from clipcheck.core.text import name_ranks
from clipcheck.core.verdict import Check, CheckName, Grade, Verdict
from clipcheck.diagnosis import never_summed
from clipcheck.diagnosis.fields import located

_DIFFERENCE_WORDS = {
    Difference.HELD: "is held by only one of",
    Difference.SHAPE: "has different shapes on",
    Difference.GRADIENT: "has a gradient on only one of",
    Difference.VALUES: "holds different values on",
}


def _in_words(found: Disagreement) -> str:
    ranks = name_ranks(found.ranks).replace(", ", " and ")
    return f"`{found.param.name}` {_DIFFERENCE_WORDS[found.difference]} {ranks}"


def as_never_summed(differing: Sequence[Disagreement], synced: Synced | None) -> Judged | None:
    """Fail copies that differ, where a placement calls them copies or the reference shows them to be terms."""
    by_axis: dict[str, list[Disagreement]] = {}
    for each in differing:
        placement, axes = each.param.placement, each.param.axes_between(*each.ranks)
        is_declared = not placement.plain and len(axes) == 1 and axes[0] in placement.axes
        if is_declared or (synced is not None and synced.adds_up(each.param.name)):
            by_axis.setdefault(axes[0], []).append(each)
    if not by_axis:
        return None
    first = next(iter(by_axis.values()))[0]
    check = Check(Grade.OUTSIDE, message=f"{_in_words(first)}; copies should be equal", ranks=first.ranks)
    causes = tuple(
        located(never_summed([each.param.name for each in found], axis), [found[0].param])
        for axis, found in by_axis.items()
    )
    return Judged(Verdict({CheckName.SYNCED: check}), None, Diagnosis(causes))


def cannot_judge(found: Sequence[Disagreement], has_pp_mesh: bool) -> NotJudged:
    """Say that the true norm is not known, and what would make it known."""
    more = f", and {len(found) - 1} more parameters differ" if len(found) > 1 else ""
    sentences = [f"{_in_words(found[0])}{more}.", "Nothing explains that, so the true norm is not known."]
    if not has_pp_mesh:
        sentences.append("If those ranks are different pipeline stages, pass pp_mesh.")
    sentences.append("If they hold different shards or experts, pass facts={name: Facts(split_over=mesh)}.")
    axis = found[0].param.axes_between(*found[0].ranks)[0]
    sentences.append(f"If they should be copies, the gradients have not been summed over `{axis}`.")
    return NotJudged("skip", " ".join(sentences))
