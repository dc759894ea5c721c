"""Names the cause of a failure by measurement, knowing nothing of the implementation's source.

A cause is named only if it accounts for what was seen. Otherwise the diagnosis says that none fits.
"""

import math
from collections.abc import Sequence

from clipcheck.core.text import name_ranks
from clipcheck.diagnosis import counting, formula, scaling
from clipcheck.diagnosis.evidence import Cause, Evidence, ProbeFailed, unexplained
from clipcheck.judge.norms import by_value


def diagnose(evidence: Evidence) -> Cause:
    """A wrong norm makes all that follows wrong, so causes are sought in the order that the clip works."""
    failed, checks = evidence.failed, evidence.checks
    try:
        if "nonfinite" in failed:
            return _nonfinite(evidence)
        if "norm" in failed:
            return _norm(evidence)
        if {"coefficient", "grads", "replicas_agree", "untouched"} & set(failed):
            return scaling.explain(evidence)
    except ProbeFailed as failure:
        return unexplained(f"{checks[failed[0]].message}. A probe gave no answer: {failure}")
    if "logged" in failed:
        return _logged(evidence)
    if "repeatable" in failed:
        return Cause("unrepeatable", f"The result is right each time, but {checks['repeatable'].message}.")
    if "ranks_agree" in failed:
        norms = by_value([reading.norm for reading in evidence.call.readings])
        return Cause("rank-rounding", f"Ranks round the norm differently, as when each adds in its own order: {norms}.")
    return unexplained(checks[failed[0]].message)


def _norm(evidence: Evidence) -> Cause:
    if missing := [reading.returned for reading in evidence.call.readings if reading.norm is None]:
        who = name_ranks(evidence.checks["norm"].ranks)
        return Cause("no-norm", f"It returns {missing[0]} on {who}, instead of the norm.")
    if cause := _other_value(evidence) or formula.carried_over(evidence) or formula.explain(evidence):
        return cause
    counted = counting.explain(evidence)
    cause = counted.cause or formula.triggered(evidence)
    if cause is None and counted.blurred:
        cause = formula.imprecise(evidence, counted.blurred)
    # Finer probes are dear. Once they have left a failure unexplained, later ones on this layout and norm go without.
    lab = evidence.lab
    fruitless: list[bool] = lab.remember("fruitless", list) if lab else []
    for classes in counting.finer_classes(lab.members if lab and not fruitless else ()):
        if cause is None:
            counted = counting.explain(evidence, classes)
            cause = counted.cause
    if cause is None and counted.all_once:
        cause = formula.imprecise(evidence, counted.blurred)
    if cause is None and lab and lab.members and counted.all_once:
        fruitless.append(True)
    return cause or unexplained(f"{evidence.checks['norm'].message}. {counted.summary}")


def _other_value(evidence: Evidence) -> Cause | None:
    """The gradients are scaled rightly, so the right norm was known, and something else is returned."""
    due, readings = evidence.call.expected, evidence.call.readings
    if {"grads", "coefficient"} & set(evidence.failed) or not due.norm:
        return None
    others = {"the norm after clipping": due.norm * due.coefficient, "the coefficient": due.coefficient}
    for what, value in others.items() if due.coefficient < 1 else ():
        if all(math.isclose(r.norm or 0, value, rel_tol=2 * due.bounds.coefficient) for r in readings):
            return Cause("other-value", f"The clip is right, but it returns {what}: {value:.6g} for {due.norm:.6g}.")
    return None


def _nonfinite(evidence: Evidence) -> Cause:
    call, ranks = evidence.call, evidence.checks["nonfinite"].ranks
    what = "NaN" if math.isnan(call.expected.norm) else "infinity"
    holders = [piece for piece in call.pieces if not math.isfinite(piece.before.sum())]
    where = f" in `{holders[0].param}` on {name_ranks(r for piece in holders for r in piece.ranks)}" if holders else ""
    norms = [call.readings[rank].norm for rank in ranks]
    if all(norm is not None and math.isfinite(norm) for norm in norms):
        seen = by_value([reading.norm for reading in call.readings], ranks)
        return Cause("nan-lost", f"The {what}{where} is lost: the norm is {seen}.")
    if len(ranks) < len(call.readings):
        return Cause("raises-unevenly", f"The {what}{where} makes some ranks raise, but not {name_ranks(ranks)}.")
    return Cause("nonfinite-ignored", "The norm is non-finite, and error_if_nonfinite=True is ignored.")


def _logged(evidence: Evidence) -> Cause:
    readings, due = evidence.call.readings, evidence.call.expected.norm
    logged: Sequence[float] = [math.nan if reading.logged is None else reading.logged for reading in readings]
    seen = f"{by_value(logged)}, where {due!r} is due"
    if len(set(map(repr, logged))) > 1 and not any(value > due * 1.01 for value in logged):
        return Cause("local-logged", f"The clip is right, but each rank logs a value that is not reduced: {seen}.")
    return unexplained(f"the clip is right, but the logged norm is {seen}")
