"""Decides whether two runs had the same model, weights and data. Without that, a difference accuses nobody."""

import shlex

import numpy as np

from clipcheck.core.floats import FORMATS
from clipcheck.recording.judging.bounds import SKETCH_ROUNDINGS
from clipcheck.recording.judging.outlines import Outline
from clipcheck.recording.judging.pairs import Pair
from clipcheck.recording.records import Gap
from clipcheck.reports.cause_text.phrases import some

_MOST_SLACK = 0.1


OTHER_OVERFLOWS = Gap(
    "It is not comparable with the reference: they skip different steps for an overflow, so their weights part.",
    "Start both with a loss scale at which nothing overflows.",
)


def _not_comparable(pair: Pair, why: str, unlock: str) -> Gap:
    return Gap(f"It is not comparable with {pair.reference.model.recording.name}: {why}.", unlock)


def other_model(pair: Pair) -> Gap | None:
    """Return the gap, if one run trains a parameter that the other does not have."""
    job, reference = pair.job, pair.reference
    extra = job.before.exists.copy()
    extra[pair.own] = False
    lacking = reference.before.exists.copy()
    lacking[pair.theirs] = False
    found = []
    if not pair.params:
        found.append("no parameter can be matched, by its weights or by a name that stands for one tensor")
    elif lacking.any():
        found.append(f"it has no {some(reference.model.names(lacking))}")
    if pair.params and extra.any():
        found.append(f"the reference has no {some(job.model.names(extra))}")
    if found:
        unlock = (
            "Train the same model. If only the names differ, seed both runs alike, since equal weights are matched, "
            "or map the names with [[rename]] in a file for --declare."
        )
        return _not_comparable(pair, ", and ".join(found), unlock)
    theirs = reference.model.sizes[pair.theirs]
    if (other := (pair.sizes != theirs) & pair.has_gradient).any():
        first = int(np.argmax(other))
        why = f"`{pair.params[first].name}` has {pair.sizes[first]:,.0f} elements, and there {theirs[first]:,.0f}"
        unlock = "Train the same model. If ranks hold shards of it, say so with [[shard]] in a file for --declare."
        return _not_comparable(pair, why, unlock)
    return None


def other_weights(pair: Pair) -> Gap | None:
    """Return the gap, if the runs start from weights that differ by more than one rounding."""
    allowed = 2 * pair.precision.roundoff + SKETCH_ROUNDINGS * FORMATS["fp32"].roundoff
    differs = pair.has_weights & (pair.weights.error > allowed)
    if not differs.any():
        return None
    recording = pair.reference.model.recording
    unlock = (
        "Seed both runs alike, and draw the weights before they are sharded. "
        "Or record the reference with --keep-weights, and this job with "
        f"--start-from {shlex.quote(str(recording.folder))}."
    )
    if not pair.is_placed[differs].all():
        unlock += " Plain shards can be loaded only once --declare says where they lie."
    return _not_comparable(pair, f"it starts from other weights in {some(pair.names(differs))}", unlock)


def drift(pair: Pair) -> str:
    """Return how the weights differ, if by now that could hide a fault, or send a token to another expert."""
    has_routing = any(each.has_routing for each in pair.job.passes)
    if pair.drift_slack <= (min(pair.precision.length, _MOST_SLACK) if has_routing else _MOST_SLACK):
        return ""
    return f"`{pair.params[int(np.argmax(pair.drifts))].name}` differs by {pair.drifts.max():.2g} of its norm"


def _rows(outline: Outline) -> set[int]:
    return {row for passes in outline.passes for row in passes.rows}


def _bag(outline: Outline) -> int:
    """Ranks that split the sequence hold parts of rows, but together the same tokens."""
    return sum({bag for passes in outline.passes for bag in passes.bags}) % 2**48


def _differ_only_in_padding(job: Outline, reference: Outline) -> bool:
    """Return whether each row of ids has its like in the other run, once a run of one id is gone from an end."""
    covers_all = all(len(each.trimmed_rows) == len(each.rows) for each in (*job.passes, *reference.passes))
    return covers_all and _has_a_like_in(job, reference) and _has_a_like_in(reference, job)


def _has_a_like_in(one: Outline, other: Outline) -> bool:
    """Two short rows that agree once each has lost one id may be two samples, so only one of them may lose it."""
    forms = {form for passes in other.passes for row in passes.trimmed_rows for form in row}
    all_forms = forms | {form for passes in other.passes for _, form in passes.short_rows}
    for passes in one.passes:
        matched = {row for row, form in passes.short_rows if form in forms}
        if any(row[0] not in matched and all_forms.isdisjoint(row) for row in passes.trimmed_rows):
            return False
    return True


def shows_data(pair: Pair) -> bool:
    """Return whether the inputs of both runs were seen."""
    return bool(_rows(pair.job) and _rows(pair.reference))


def other_data(pair: Pair) -> Gap | None:
    """Return the gap, if the runs are seen to train on different samples."""
    job, reference = pair.job, pair.reference
    own, theirs = _rows(job), _rows(reference)
    if not shows_data(pair) or own == theirs or _bag(job) == _bag(reference) or _differ_only_in_padding(job, reference):
        return None
    why = (
        f"step {job.number} has other data, with {len(own)} different rows where the reference has {len(theirs)}, "
        f"and {len(own & theirs)} in common"
    )
    unlock = (
        "Give both runs the same global batches: the same order of samples, and the same product of "
        "data-parallel ranks, batch size and accumulation."
    )
    return _not_comparable(pair, why, unlock)


def other_inputs(pair: Pair) -> Gap | None:
    """Return the gap, if something other than the gradients' way through the ranks can explain a difference."""
    job, reference = pair.job, pair.reference
    if gap := other_data(pair):
        return gap
    passes = [*job.passes, *reference.passes]
    if any(each.is_random for each in passes):
        why = "the gradients differ, and the forward pass draws random numbers, as dropout does"
        return _not_comparable(pair, why, "Turn dropout and other noise off in both runs.")
    if any(each.has_batch_norm for each in passes) and job.passes[0].bags != reference.passes[0].bags:
        why = "the gradients differ, and BatchNorm takes its statistics over each rank's and microbatch's own samples"
        return _not_comparable(pair, why, "Put BatchNorm in eval mode, or use SyncBatchNorm without accumulation.")
    return None
