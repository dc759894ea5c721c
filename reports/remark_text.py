"""The words for why something was not judged, with its remedy, and for the notes on a recorded job."""

import shlex
from typing import Any

from clipcheck.core.endings import Ending
from clipcheck.core.recording_format import ENDING_FILE
from clipcheck.core.remarks import Note, Noted, Reason, Remark, Why
from clipcheck.core.text import name_ranks
from clipcheck.reports.cause_text.phrases import some, steps_in_words

_COPY_AGAIN = "Copy the recording again, whole, or record the job again."
_HOW_TO_BE_SEEN = (
    "The job must train a torch.nn.Module or call an optimizer's `step`, in a Python process that inherits PYTHONPATH "
    "and PYTHON_CLIPCHECK_RECORDING, and has no -I, -E or -S. With ssh, a container or a cluster's queue, run "
    "`clipcheck record` on the far side."
)
_ENDED = "The job {ending}. {steps_so_far} recorded on every rank."
_MAKE_IT_ACT = "`clipcheck check` makes it act, unless given --no-align. Or record more steps, or lower max_norm."
_COMPARE = "Compare the job with one device, by `clipcheck parity`."
_SAME_MODEL = (
    "Train the same model. If only the names differ, seed both runs alike, since equal weights are matched, "
    "or map the names with [[rename]] in a file for --declare."
)
_SAME_WEIGHTS = (
    "Seed both runs alike, and draw the weights before they are sharded. "
    "Or record the reference with --keep-weights, and this job with --start-from {path_in_shell}."
)
_SAME_BATCHES = "Give both runs the same global batches, or take the data from a DataLoader."
_SAME_SIZE = "Give the reference the job's global batch size."
_CHECK_DECLARATIONS = "Check the marked entries of {path}, and add --declare {job}=THAT_FILE."
_NOT_FOLLOWED = "{job} could not be made to follow it: {because}."
_MISLED = (
    "{job} takes something from its own batch, or from elsewhere, that was not replaced with the batch, "
    "such as a count of tokens."
)

_REASONS = {
    Why.LOST_PARTS: ("Its recording has lost all or part of {names}.", _COPY_AGAIN),
    Why.STRAY_PROCESSES: (
        "{numbers[0]:.0f} processes trained, and the job has a world size of {numbers[1]:.0f}. Only the first process "
        "of each rank was judged.",
        "Record one job in each command, and give each its own folder.",
    ),
    Why.RECORDER_FAILED: (
        "The recorder gave up on {ranks}: {quoted}.",
        "Unless the disk was full, please report it, with the last line of {path}.",
    ),
    Why.RECORDER_NOT_LOADED: (
        "The recorder could not be loaded into {quoted}.",
        "The job needs Python 3.11 or later, torch 2.9 or later, and NumPy.",
    ),
    Why.STEPS_UNSEEN: ("It was stopped, since its steps cannot be seen: {quoted}.", _HOW_TO_BE_SEEN),
    Why.NO_OPTIMIZER_STEP: ("No optimizer step was seen.", f"If its output does not say why: {_HOW_TO_BE_SEEN}"),
    Why.ENDED_EARLY: (_ENDED, "Mend the job, and run it again."),
    Why.NOT_SIMULATED: (_ENDED, "Turn that off in the job's own options, or run it on a GPU."),
    Why.NO_ENDING: (_ENDED, f"Wait for it to end. Otherwise: {_COPY_AGAIN}"),
    Why.MISSING_RANKS: (
        "There is no step of {ranks} of {numbers[0]:.0f}.",
        "If other nodes recorded them, copy their launch-* folders into this one, and compare it.",
    ),
    Why.ONLY_REPLAYS: (
        "Every step was replayed from a CUDA graph, so none of its backward passes was seen.",
        "Turn the graphs off in the job's own options, or let it make a whole step before the capture.",
    ),
    Why.UNINITIALISED: (
        "Its gradients are not finite, since the weights of {names} were never initialised: before the first step, "
        "they hold NaN or whatever the memory held.",
        "Initialise or load every parameter after `to_empty` or `torch.empty`.",
    ),
    Why.NO_GRADIENTS: (
        "Nothing was trained: in no recorded step did an optimizer get a finite gradient other than zero.",
        "Check that the optimizer holds the model's parameters, or record more steps.",
    ),
    Why.NO_UPDATE: (
        "Nothing was trained: no recorded step changed a weight.",
        "Check the learning rate. If it warms up from 0, record more steps.",
    ),
    Why.NO_MORE_UPDATES: (
        "After {steps} it made {numbers[0]:.0f} more backward passes, and no update.",
        "If it skips steps that are not finite, check that it clears their gradients.",
    ),
    Why.WEIGHTS_NOT_FINITE: (
        "The update of {steps} made its weights NaN or infinite, so no later step shows anything.",
        "Find what makes that step's loss or gradients not finite. If the job is meant to skip such steps, add "
        "--policy skip-nonfinite.",
    ),
    Why.MAYBE_REPLICAS: (
        "Ranks hold equal weights and different gradients under {names}. They were taken for different tensors, but "
        "may be copies that are never summed.",
        "Compare the job with one device, or say with --declare where its plain shards lie.",
    ),
    Why.ALWAYS_ZERO: (
        "The gradients of {names} were zero in every step that was judged, so a fault in them would not show.",
        "Take more --steps. Freeze a parameter that never gets a gradient.",
    ),
    Why.EACH_TRAINS_ALONE: (
        "Its processes each train as one device would, so nothing shows whether gradients are summed over them.",
        "Check that it joins them in a process group, wraps the model, and gives each its own data.",
    ),
    Why.NOT_CONTRIBUTIONS: (
        "The gradients of {names} hold something besides what the backward passes gave them, so it does not show "
        "whether each microbatch counts once. The job may add to them, mask them or compress them.",
        _COMPARE,
    ),
    Why.UNEQUAL_WEIGHTS: (
        "Its microbatches and ranks count from 1 to {numbers[0]:.3g} times in the gradients. That is right if they are "
        "weighed by their tokens, but its loss could not be read.",
        _COMPARE,
    ),
    Why.OTHER_FACTOR: (
        "A microbatch counts {numbers[0]:.3g} times as much in the gradients of {names} as in the others. That may be "
        "meant, or be made up for inside the graph.",
        _COMPARE,
    ),
    Why.ALWAYS_DISCARDS: (
        "In {steps} it throws its first backward passes away, as a warm-up does, and no step shows that it keeps them.",
        "Take more --steps.",
    ),
    Why.REDUCTION_UNSEEN: (
        "Its ranks give the optimizer different gradients for {names}, and end with equal weights. But the gradients "
        "were not seen to be exchanged, so those may be one rank's weights.",
        _COMPARE,
    ),
    Why.NAMED_CLIP_NOT_CALLED: (
        "{quoted}, which --clip names, was never called.",
        "Name the function that the job does call, or give --clip none if it has no clip.",
    ),
    Why.CLIP_IDLE: (
        "Its clip never acted, since the norm was never clearly above max_norm. So the scaling was not judged.",
        _MAKE_IT_ACT,
    ),
    Why.NO_CLIP_ACTED: (
        "No clip changed the gradients, so it may have none, or one that did not act.",
        f"If it has none, give --clip none. If it has one, {_MAKE_IT_ACT}",
    ),
    Why.CLIP_IDLE_IN_PROBE: ("{because} Larger gradients did not show more.", "Lower max_norm, or give --clip none."),
    Why.CLIP_LATE: (
        "It calls its clip only after the optimizer's step, where it can change nothing.",
        "Clip before the step. To only measure the norm, use a max_norm of inf.",
    ),
    Why.CLIP_UNREAD: (
        "Its clip could not be read: the norm that it takes, or its max_norm, is not known.",
        "Name the function with --clip, or compare the job with one device.",
    ),
    Why.CLIP_WITHOUT_LIMIT: (
        "Its clip could not be read, and leaves another norm in each step, such as {numbers[0]:.4g} and "
        "{numbers[1]:.4g}.",
        "Name the function with --clip, and have it return its norm.",
    ),
    Why.NORM_IN_16_BITS: (
        "Its norm is further off than sums in 16 bits usually are, but no further than they can be.",
        "Take the norm in fp32, or run the job with fp32 gradients.",
    ),
    Why.LARGE_PARTIAL_TERMS: (
        "The Partial terms of {names} are too large to keep, so its norm is not known.",
        "Redistribute those gradients before the clip, or try a smaller model.",
    ),
    Why.UNCLIPPED_BY_PLACEMENT: (
        "Its clip is not given {names}, which lie otherwise over the ranks than those that it is given.",
        "Compare the job with one device, which shows whether that is meant.",
    ),
    Why.CLIPPED_APART_BY_PLACEMENT: (
        "It clips {names} by a norm of their own, and they lie otherwise over the ranks than the optimizer's others.",
        "Compare the job with one device, which shows whether that is meant.",
    ),
    Why.REFERENCE_WITHOUT_STEPS: ("Its reference, {job}, has no step to compare it with.", "Mend the reference."),
    Why.REFERENCE_SKIPPED: (
        "{job} made no update in {steps}, or one that is not finite.",
        "Record it for as many steps, from a loss scale that does not overflow.",
    ),
    Why.REFERENCE_REPLICAS_DIFFER: (
        "The reference's own copies differ, so it is no guide.",
        "Mend the reference first.",
    ),
    Why.REFERENCE_CLIP_WRONG: (
        "The reference's own clip is wrong, so the clips were not compared.",
        "Mend the reference.",
    ),
    Why.OTHER_OVERFLOWS: (
        "It is not comparable with the reference: they skip different steps for an overflow, so their weights part.",
        "Start both with a loss scale at which nothing overflows.",
    ),
    Why.NOTHING_MATCHED: (
        "It is not comparable with {job}: no parameter can be matched, by its weights or by a name that stands for "
        "one tensor.",
        _SAME_MODEL,
    ),
    Why.LACKS_PARAMETERS: ("It is not comparable with {job}: it has no {names}.", _SAME_MODEL),
    Why.EXTRA_PARAMETERS: ("It is not comparable with {job}: the reference has no {names}.", _SAME_MODEL),
    Why.OTHER_PARAMETERS: (
        "It is not comparable with {job}: it has no {names}, and the reference has no {other_names}.",
        _SAME_MODEL,
    ),
    Why.OTHER_SIZE: (
        "It is not comparable with {job}: {names} has {numbers[0]:,.0f} elements, and there {numbers[1]:,.0f}.",
        "Train the same model. If ranks hold shards of it, say so with [[shard]] in a file for --declare.",
    ),
    Why.OTHER_WEIGHTS: ("It is not comparable with {job}: it starts from other weights in {names}.", _SAME_WEIGHTS),
    Why.OTHER_PLAIN_SHARDS: (
        "It is not comparable with {job}: it starts from other weights in {names}.",
        f"{_SAME_WEIGHTS} Plain shards can be loaded only once --declare says where they lie.",
    ),
    Why.OTHER_SAMPLES: (
        "It is not comparable with {job}: they trained on different samples. In {steps}, they share "
        "{numbers[2]:.0f} of its {numbers[0]:.0f}, and the reference has {numbers[1]:.0f}.",
        "Give both runs the same global batches: the same order of samples, and the same product of data-parallel "
        "ranks, batch size and accumulation.",
    ),
    Why.RANDOM_FORWARD: (
        "It is not comparable with {job}: the gradients differ, and the forward pass draws random numbers, as dropout "
        "does.",
        "Turn dropout and other noise off in both runs.",
    ),
    Why.BATCH_NORM: (
        "It is not comparable with {job}: the gradients differ, and BatchNorm takes its statistics over each rank's "
        "and microbatch's own samples.",
        "Put BatchNorm in eval mode, or use SyncBatchNorm without accumulation.",
    ),
    Why.STEPS_NOT_COMPARED: (
        "It was not compared in {steps}: {because}.",
        "`clipcheck parity` compares every step, unless given --no-align. Or take fewer --steps.",
    ),
    Why.STEPS_AFTER_A_FAULT: (
        "It was not compared in {steps}: {because}.",
        "Mend the fault, or give --steps 1 to judge the first step alone.",
    ),
    Why.STALLED_SUMS: (
        "The gradients of {names} differ from the reference's, but that need not be its fault. On the CPU, torch adds "
        "a LayerNorm's rows in 16 bits, and a sum of so many stops growing.",
        "Give each pass at most 256 rows, or run on real or simulated GPUs, which add in fp32.",
    ),
    Why.CLIP_NOT_FOUND: (
        "The optimizers consume the reference's gradients, but the clip of {job} was not found. An active clip hides "
        "a common factor, so the gradients before it must be compared too.",
        "Name the function that clips with --clip.",
    ),
    Why.LIMIT_IN_16_BITS: (
        "Its clip leaves another norm than the reference's. Rounding in 16 bits could do that, and so could a fault.",
        "Name the function with --clip, and have it return its norm in fp32.",
    ),
    Why.ONLY_NORMS: (
        "Where the ranks' parts of {names} lie is unknown, so only norms were compared.",
        "Say where they lie, with [[shard]] in a file for --declare.",
    ),
    Why.UPDATE_TOO_SMALL: (
        "A fused kernel updates {names} by too little to tell from the rounding of the weights.",
        "Raise its learning rate in both runs.",
    ),
    Why.TOO_SENSITIVE: (
        "Rounding alone moves the gradients of {names} too far to tell a fault from it.",
        "Compare the runs in a finer precision.",
    ),
    Why.SHARDS_UNKNOWN: ("Where the shards of {names} lie cannot be told.", _CHECK_DECLARATIONS),
    Why.SHARDS_GUESSED: (
        "The shards of {names} were taken to lie in the order of the ranks, and none fused.",
        _CHECK_DECLARATIONS,
    ),
    Why.ALIGNING_FAILED: (_NOT_FOLLOWED, "Please report it, and meanwhile add --no-align."),
    Why.WEIGHTS_NOT_FOLLOWED: (_NOT_FOLLOWED, "Add --no-align to compare the first step."),
    Why.BATCHES_NOT_FOLLOWED: (_NOT_FOLLOWED, _SAME_BATCHES),
    Why.LARGER_BATCHES_NOT_FOLLOWED: (
        f"{_NOT_FOLLOWED} They have {{numbers[0]:.3g}} times its own samples.",
        _SAME_SIZE,
    ),
    Why.LOADED_LATE: (
        "{job} computes something from its weights before it calls a module, and so from its own.",
        "Seed both runs alike.",
    ),
    Why.OTHER_STATE: (
        "The runs start with other values in {names}, which no optimizer trains.",
        "Initialise those alike, also after `to_empty`.",
    ),
    Why.MATCHED_BY_ORDER: (
        "Only their order matches {names} with parameters of {job}.",
        "Seed both runs alike, or map the names with [[rename]] in a file for --declare.",
    ),
    Why.SEQUENCE_ORDER_GUESSED: (
        "Its ranks hold parts of each sequence, which were joined in the order of the ranks.",
        "Give both runs the same global batches.",
    ),
    Why.MISLED: (_MISLED, _SAME_BATCHES),
    Why.MISLED_BY_SIZE: (_MISLED, _SAME_SIZE),
    Why.LOSS_IS_A_SUM: (
        "The loss of {job} is a sum over its samples, so its ranks may be meant to sum too.",
        _SAME_SIZE,
    ),
    Why.STORED_IN_WORDS: ("{quoted}", ""),
    Why.NOT_CLIPPABLE: (
        "Neither the job's gradients nor stand-ins for them can have a finite norm above max_norm, so clipping was "
        "not tried.",
        "Audit a step whose gradients do.",
    ),
    Why.NOT_FINITE: (
        "The job's gradients are not finite, so the reference was not compared.",
        "Audit a step where they are.",
    ),
    Why.REFERENCE_NOT_FINITE: (
        "The reference's gradients are not finite, so it was not compared.",
        "Audit a step where they are.",
    ),
    Why.ALL_ZERO: (
        "All the gradients are zero, the reference's too, so comparing them shows nothing.",
        "Audit another step.",
    ),
    Why.ALREADY_CLIPPED: (
        "The {job}'s gradients are already clipped: their norm is {numbers[0]:.4g}, and they are {numbers[1]:.4g} "
        "times the other side's. That would hide a factor that is wrong in all of them.",
        "Call the audit before any clipping.",
    ),
    Why.ONLY_WITHIN_WORST_CASE: (
        "The {quoted} is {numbers[0]:.2g} of itself off. Rounding could do that at worst, and so could a fault.",
        "Take the norm in a wider dtype.",
    ),
    Why.IN_FURTHER_RUN: ("In its {path}: {because}", ""),
    Why.IN_FOLLOWING_RUN: ("As {job} followed it: {because}", ""),
    Why.IN_PROBE: ("In the probe: {because}", ""),
    Why.IN_DOUBT: ("Its gradients differ from the reference's, but that need not be its fault. {because}", ""),
    Why.STARTS_APART: ("its copies differ, and one device cannot have two values for a weight", ""),
    Why.REPLICAS_PARTED: ("copies of the weights differ by then", ""),
    Why.DRIFTED: ("by then the weight {names} differs by {numbers[0]:.2g} of its norm", ""),
    Why.RANK_RAISED: ("{ranks} of {job} raised {quoted}", ""),
    Why.WEIGHTS_NOT_KEPT: ("its weights were not found in {steps}", ""),
    Why.ENDED_WITH_WEIGHTS: ("with its weights, it {ending}", ""),
    Why.ENDED_WITH_BATCHES: ("with its weights and batches, it {ending}", ""),
    Why.CANNOT_FEED: ("{quoted}", ""),
    Why.OTHER_SAMPLES_REMAIN: ("with its batches, other samples still reach the model", ""),
}
"""The sentence and the remedy of each. One with no remedy takes that of the reason which it cites."""

_NOTES = {
    Noted.JUDGED_ALONE: "Checked {steps}, with no reference.",
    Noted.COMPARED: "Checked {steps}, and compared {other_steps} with {job}.",
    Noted.ENDED_LATER: ("After the recorded steps, the job {ending}."),
    Noted.SIMULATED: ("It ran on simulated GPUs. No GPU was used."),
    Noted.CHECKED_REPLICAS: "Checked: the copies of each gradient agree.",
    Noted.CHECKED_WEIGHTS: "Checked: the copies of each weight are still equal after {steps}.",
    Noted.CHECKED_COUNTING: (
        "Checked: each backward pass counts once in every gradient ({numbers[0]:.0f} a step, on {quoted})."
    ),
    Noted.CHECKED_TOKENS: "Checked: every token or sample counts the same.",
    Noted.CHECKED_CLIP: "Checked: the clip scales the gradients to {quoted}, on every rank.",
    Noted.CHECKED_CLIP_BY_HAND: (
        "Checked: its own clip scales the gradients alike on every rank, to {quoted}, as measured."
    ),
    Noted.CHECKED_CLIP_BY_VALUE: "Checked: the clip limits each element to {numbers[0]:.6g}, on every rank.",
    Noted.CHECKED_UPDATE: "Checked: the weights move as those of {job} do.",
    Noted.TOTAL_OF_TOKENS: "The gradient is {quoted}the mean over tokens or samples.",
    Noted.TOTAL_OF_LOSSES: "The gradient is {quoted}the mean of the microbatches' losses.",
    Noted.TOTAL_VARIES: (
        "From step to step, the gradient is {numbers[0]:.4g} to {numbers[1]:.4g} times the mean over tokens or samples."
    ),
    Noted.NEVER_TRAINED: "Its optimizer holds {names}, which got no gradient in those steps.",
    Noted.FROZEN: "It does not train {names}, which is taken as meant.",
    Noted.NEEDS_PARITY: (
        "Not checked: the arithmetic inside the graph, which is split over the ranks. That needs a reference: "
        "clipcheck parity --run one='THE SAME JOB ON ONE DEVICE' --run job={quoted}"
    ),
    Noted.NO_CONTRIBUTIONS: "Not checked: whether each microbatch counts once. The recording has no backward pass.",
    Noted.REPLAYED: "Not checked: the passes that a CUDA graph replayed in {steps}, since a replay runs no Python.",
    Noted.UPDATED_IN_BACKWARD: (
        "A fused kernel updates {names} during the backward pass, unclipped. Only `parity` checks that update."
    ),
    Noted.WEIGHTS_BLURRED: (
        "Not checked: the weight of a single microbatch or rank. They are so many and so alike that rounding could "
        "hide one that is dropped or doubled. Use fewer, or keep the gradients in fp32."
    ),
    Noted.SUMS_IN_16_BITS: "Its fp32 gradients are summed in 16 bits on the way, which is taken as meant.",
    Noted.SCALE_KEPT: "Its loss scale stays at {numbers[0]:.6g} after {steps} overflows, which is taken as meant.",
    Noted.DISCARDED: (
        "In {steps} it throws away what its first backward passes gave, which is taken for a warm-up or skipped batch."
    ),
    Noted.GRADIENTS_THROWN_AWAY: "It throws the gradients of {names} away before the update, which is taken as meant.",
    Noted.WEIGHED_BY_TOKENS: "It weighs its ranks or microbatches by their tokens, after the backward pass.",
    Noted.SCALED_APART: "It scales the gradients of {names} by {numbers[0]:.3g}, which is taken as meant.",
    Noted.LOSS_UNREAD: (
        "Not checked: whether every token counts the same. Its loss is compiled, fused, written by hand, or weighs "
        "each token by itself."
    ),
    Noted.LOSS_WEIGHS_TOKENS: (
        "Its losses give their tokens from {numbers[0]:.3g} to {numbers[1]:.3g} times the mean weight, which is taken "
        "as meant."
    ),
    Noted.FURTHER_LOSS_TERMS: (
        "Not checked: whether the further terms of its loss are divided by the number of microbatches. That shows "
        "against a run with another number."
    ),
    Noted.MEAN_OF_MEANS_DECLARED: "Its loss is a mean of means over unequal microbatches, as --policy declares.",
    Noted.SHORT_WINDOW_DECLARED: "It divides a short window by the full count, as --policy declares.",
    Noted.SHORT_WINDOW_AHEAD: (
        "Not checked: {steps}, which ends the epoch with fewer microbatches. `clipcheck record` judges a real run."
    ),
    Noted.ACCUMULATES_ALIKE: (
        "Not compared: accumulation. It and {job} accumulate alike, so they would share a fault in that, such as a "
        "term of the loss that is not divided. Give one of them a single microbatch."
    ),
    Noted.REDUCES_INSIDE: "Its optimizer sums the ranks' gradients inside `step`, so that is judged by the weights.",
    Noted.OTHER_RATE: "Its learning rate is {numbers[0]:.6g}, and that of {job} is {numbers[1]:.6g}.",
    Noted.OTHER_OPTIMIZER: "Not compared: the update. Its optimizer differs from that of {job} in {names}.",
    Noted.SKIPPED: "Its GradScaler skipped {steps} for an overflow.",
    Noted.BOUND_DERIVED: ("The bound is {numbers[0]:.2g}, derived from {quoted}."),
    Noted.BOUND_WITH_KINKS: ("The bound is {numbers[0]:.2g}, derived from {quoted} and from kinks such as ReLU's."),
    Noted.BOUND_IN_FLOAT8: "The bound is {numbers[0]:.2g}, since its products are taken in 8 bits.",
    Noted.BOUND_BY_NUDGE: (
        "The bound is {numbers[0]:.2g}, measured: one rounding of the weights moves a gradient by {numbers[1]:.2g}."
    ),
    Noted.BOUND_BY_ANGLE: ("The bound is {numbers[0]:.2g}, measured: rounding in {quoted} turns the median gradient."),
    Noted.NUDGE_MEASURED: ("One rounding of the weights was measured to move a gradient by {numbers[0]:.2g}."),
    Noted.CLIPS_LATE: ("It clips after the optimizer's step."),
    Noted.CLIPS_EARLY_TOO: ("It also clips before the last backward pass of a step. Only the last clip is judged."),
    Noted.HAS_NO_CLIP: ("It has no clip: in a probe, a norm of {numbers[0]:.2g} reached the optimizer unchanged."),
    Noted.CLIP_PASSED: "The clip itself passed.",
    Noted.NO_NORM_CLIP: ("Not checked: its clip, which does not give one factor to each set of gradients, once."),
    Noted.UNKNOWN_CLIP: (
        "No known clip is called, so only the factors on its gradients are judged. --clip names a function."
    ),
    Noted.NO_NORM_RETURNED: ("Its clip returns no norm, so only the factors that it applies are judged."),
    Noted.NO_GRADIENT_GIVEN: ("Its clip is given no gradient, as happens with a generator that is already used up."),
    Noted.PROBED: "Its clip was made to act in a probe: a further step with larger gradients, which is thrown away.",
    Noted.UNCLIPPED: ("It leaves {names} out of its clip, which is taken as meant."),
    Noted.CLIPPED_APART: (
        "It clips {numbers[0]:.0f} groups of parameters apart, each by its own norm, which is taken as meant."
    ),
    Noted.NORM_ESTIMATED: (
        "The Partial terms of {names} are too large to keep, so the norm is judged only within {numbers[0]:.2g}."
    ),
    Noted.UNPLACED: ("Ranks hold different tensors under {names}, at unknown positions. Each counts once."),
    Noted.COMPARED_AS_RAN: ("It has the weights and batches of {job}, so both were compared as they ran."),
    Noted.GIVEN_WEIGHTS: ("Aligned: {job} was given this job's weights for {steps}. The batches agree."),
    Noted.FED_BY_LOADER: (
        "Aligned: {job} was given this job's weights and batches for {steps}, through its DataLoader."
    ),
    Noted.FED_AT_MODEL: (
        "Aligned: {job} was given this job's weights and batches for {steps}, as they enter the model and the loss."
    ),
    Noted.RESIZED: ("Those have {numbers[0]:.3g} times as many samples as its own."),
    Noted.ONE_STREAM: ("All ranks train on the same samples, which count once."),
    Noted.LOSS_DIVIDED: ("Its loss grows with their number, so it was divided by that."),
    Noted.STORED_IN_WORDS: "{quoted}",
    Noted.SHARDS_FOUND: ("Its plain shards were found to lie along {names}."),
}


def reason_words(reason: Reason) -> tuple[str, str]:
    """Return why something was not judged, and what would get it judged."""
    sentence, remedy = _REASONS[reason.why]
    cited, cited_remedy = reason_words(reason.because) if reason.because else ("", "")
    words = _in_words(reason) | {"because": cited}
    return sentence.format(**words), remedy.format(**words) or cited_remedy


def note_words(*notes: Note) -> str:
    """Return the sentences of some notes, as one paragraph."""
    return " ".join(_NOTES[note.kind].format(**_in_words(note)) for note in notes)


def _in_words(remark: Remark) -> dict[str, Any]:
    return vars(remark) | {
        "names": some(remark.names),
        "other_names": some(remark.other_names),
        "steps": steps_in_words(remark.steps),
        "other_steps": steps_in_words(remark.other_steps),
        "steps_so_far": f"Steps up to {remark.steps[-1]} were" if remark.steps else "No step was",
        "ranks": name_ranks(remark.ranks),
        "path_in_shell": shlex.quote(remark.path),
        "ending": how_it_ended(remark.ending),
    }


def how_it_ended(ending: Ending | None) -> str:
    """Return words such as 'failed with exit code 1'."""
    if ending is None:
        return f"has no {ENDING_FILE} that can be read, so it is still running or its `record` was killed"
    if ending.not_simulated:
        return f"cannot run on simulated GPUs: {ending.not_simulated}"
    if ending.how == "failed":
        return f"failed with exit code {ending.code}"
    words = {"timed out": "ran past --timeout", "interrupted": "was interrupted", "stopped": "was stopped"}
    return words.get(ending.how, "ended")
