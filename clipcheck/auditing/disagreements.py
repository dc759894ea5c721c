"""What to make of ranks that should hold the same gradient, and do not."""

from collections.abc import Sequence

from clipcheck.auditing.synced import Synced
from clipcheck.core.causes import Diagnosis
from clipcheck.core.disagreements import Disagreement
from clipcheck.core.outcome import Judged
from clipcheck.core.verdict import Check, CheckName, Grade, Verdict
from clipcheck.diagnosis.gradients import never_summed
from clipcheck.reports.audit_notes import disagreement_words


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
    check = Check(
        Grade.OUTSIDE, message=f"{disagreement_words(unsummed[0])}; copies should be equal", ranks=unsummed[0].ranks
    )
    axes_by_name = {param.name: param.axes_between(*ranks)[:1] for param, ranks, _ in unsummed}
    causes = never_summed(axes_by_name, [disagreement.param for disagreement in unsummed])
    return Judged(Verdict({CheckName.SYNCED: check}), None, Diagnosis(tuple(causes)))
