"""The sentences about an error, a hang or a crash."""

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause
from clipcheck.core.rank_states import summarise
from clipcheck.core.text import name_ranks
from clipcheck.reports.cause_text.phrases import capitalised

REFUSALS = {
    "cpu-tensor": "A CPU tensor is passed to a collective on an NCCL group",
    "mixed-devices": "One operation mixes CPU and GPU tensors",
    "not-contiguous": "A tensor that is not contiguous is passed to an NCCL collective",
}
_TRAITS = {
    ev.Trait.NO_GRADIENTS: "with no gradients",
    ev.Trait.EMPTY_SHARD: "with an empty shard",
    ev.Trait.MISSING_GRADIENT: "with a gradient missing",
}


def sentence(cause: Cause, evidence: ev.RankEvidence) -> str:
    """Return what became of the ranks."""
    match evidence:
        case ev.Endings(summary, _, trait):
            return f"{_ended(capitalised(summary))}{_set_apart(cause, trait)}"
        case ev.Refused(what, summary, trait):
            return f"{REFUSALS[what]}: {_ended(summary)}{_set_apart(cause, trait)}"
        case ev.Mismatch(summary):
            return (
                f"Ranks disagree on one collective: {summary}. Under NCCL the result is undefined, and may be silent."
            )
        case ev.LeftWaiting(waiting):
            return f"Only {name_ranks(cause.ranks)} raised on the non-finite norm; {summarise(waiting)}."


def _ended(text: str) -> str:
    """End a sentence, unless the error's message that it quotes has done so."""
    return text if text.endswith((".", "!", "?")) else f"{text}."


def _set_apart(cause: Cause, trait: ev.Trait | None) -> str:
    return f" Only {name_ranks(cause.ranks)} came {_TRAITS[trait]}." if trait else ""
