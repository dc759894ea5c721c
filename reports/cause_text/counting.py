"""The sentences about how often a parameter is counted in the norm."""

from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import Counting, NotCounting, Operation
from clipcheck.reports.cause_text.phrases import axis_product, no_known_cause, number, placement_words, some

_OPERATIONS: dict[Operation | None, str] = {
    "max": "MAX, where powers must be added",
    "sum": "SUM, where the inf norm needs MAX",
    "norms": "a sum of norms, not of their powers",
}


def sentence(cause: Cause, evidence: Counting | NotCounting) -> str:
    """Return what the probes of the counting showed."""
    if isinstance(evidence, NotCounting):
        return no_known_cause(f"{evidence.message}. {_why_not(cause, evidence)}")
    text = _clause(cause, evidence)
    if len(cause.parameters) == 1:
        return f"{text}."
    if evidence.is_every_parameter:
        return f"{text}. So is every other parameter."
    return f"{text}. So it is for {some(cause.parameters[1:], 1)}."


def _why_not(cause: Cause, evidence: NotCounting) -> str:
    if evidence.result == "once":
        return "Probed by itself, each parameter is counted once"
    if evidence.result == "unfitted":
        return f"No sum, maximum or mean over mesh axes gives what it reports for {some(cause.parameters)}"
    if cause.related and isinstance(cause.related.evidence, Counting):
        return f"In a probe, {_clause(cause.related, cause.related.evidence)}, but that does not account for the value"
    return ""


def _clause(cause: Cause, evidence: Counting) -> str:
    if not cause.placement:
        return f"`{cause.parameters[0]}` {_predicate(cause, evidence)}"
    placement = placement_words(cause.placement).removeprefix("(")
    if not cause.placement.startswith("("):
        placement += ")"
    return f"`{cause.parameters[0]}` ({placement} {_predicate(cause, evidence)}"


def _predicate(cause: Cause, evidence: Counting) -> str:
    axes, count = axis_product(cause.axes), cause.factor or 0.0
    any_match = " or of ".join(map(axis_product, evidence.matches))
    match cause.kind:
        case CauseKind.LEFT_OUT if evidence.operation == "first":
            return f"is counted only on the first rank of {axes}, though the others hold other parts"
        case CauseKind.LEFT_OUT:
            return "is left out of the norm"
        case CauseKind.PARTIAL_NOT_SUMMED:
            return f"has its Partial parts measured before they are added over {axes}"
        case CauseKind.NEVER_REDUCED:
            return f"is never reduced over {axes}: ranks there do not see each other's part"
        case CauseKind.REDUCE_OP if evidence.over == "shards":
            return f"is reduced over {axes} with {_OPERATIONS[evidence.operation]}"
        case CauseKind.REDUCE_OP:
            return f"has the norms of its copies on {axes} added together"
        case CauseKind.OVER_COUNTED if evidence.over == "tied-stages":
            return f"is counted {count:.3g} times, once for each stage that holds it"
        case CauseKind.OVER_COUNTED:
            return f"is counted {count:.3g} times, once for each rank of {any_match}"
        case CauseKind.UNDER_COUNTED:
            return f"is counted 1/{1 / count:.3g} times: its share is divided by the size of {any_match}"
    return f"is counted {number(count)} times, which matches no mesh axis"
