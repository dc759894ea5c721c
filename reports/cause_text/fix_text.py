"""What to change, for each way of being wrong. tests/fixes applies each of these to a wrong implementation or job."""

import enum

from clipcheck.core.scripts import Call

_CLIP, _BACKWARD, _STEP = Call.CLIP, Call.BACKWARD, Call.STEP


class Fix(enum.Enum):
    """The call at which to make a change, and the change. `fixes.py` fills in the names in braces."""

    # How the norm counts
    COUNT_COPIES_ONCE = (
        _CLIP,
        "Do not sum the norm of {names} over {axes}, whose ranks hold copies. Sum it only over the groups that shard "
        "the gradient.",
    )
    COUNT_TIED_ONCE = _CLIP, "Count {names} on the first stage that holds it, and still scale it on every stage."
    SUM_NOT_AVERAGE = _CLIP, "Sum the squared norm of {names} over {axes}, and do not divide it by that group's size."
    COUNT_EACH_ONCE = _CLIP, "Sum each gradient's squared norm over the groups that shard it, and over no others."
    GIVE_ALL = _CLIP, "Put {names} into the norm: take every parameter whose `.grad` is not None, anew in each step."
    COUNT_ON_EVERY_RANK = _CLIP, "Count {names} on every rank of {axes}, since those hold different elements."
    REDUCE_THE_NORM = (
        _CLIP,
        "Sum the squared norm of the shards over {axes} with `dist.all_reduce`, before you take the root and clip.",
    )
    REDUCE_OVER_STAGES = (
        _CLIP,
        "Take the stage's norm with `get_total_norm`, all-reduce its square over the pipeline group, and give the root "
        "to `clip_grads_with_norm_`.",
    )
    CLIP_DTENSORS = (
        _CLIP,
        "Give the parameters themselves to `torch.nn.utils.clip_grad_norm_`. In a clip of your own, take each norm "
        "with `.full_tensor()`, not `.to_local()`.",
    )
    CLIP_WITH_FSDP1 = _CLIP, "Call `model.clip_grad_norm_(max_norm)` on the FSDP root, which reduces over the shards."
    RIGHT_REDUCE_OP = (
        _CLIP,
        "Reduce the p-th powers with SUM and take the root last. For the inf norm, reduce with MAX.",
    )
    ADD_PARTIALS_FIRST = (
        _CLIP,
        "Before you take the norm of a Partial gradient, `redistribute` it to `Replicate()`, or call `.full_tensor()`.",
    )

    # The norm itself
    NORM_FORMULA = (
        _CLIP,
        "With `p = float(norm_type)`, take `sum(abs(g) ** p) ** (1 / p)`. For inf, take `max(abs(g))` and no root.",
    )
    KEEP_NO_STATE = _CLIP, "Keep nothing between calls: list the gradients, and start their total from zero, each time."
    USE_THIS_NORM = _CLIP, "Wait for this step's norm, and clip by that."
    WIDEN = (
        _CLIP,
        "Keep the powers, their sum, the norm and the coefficient in fp32, or in fp64 for fp64 gradients. Widen before "
        "you square, as `torch.linalg.vector_norm(g, dtype=torch.float32)` does.",
    )
    LOG_THE_WHOLE = _CLIP, "Log the reduced norm. If it is a DTensor, that is `norm.full_tensor().item()`."
    RETURN_THE_NORM = _CLIP, "Return the whole norm as it was before the clip, on every rank."
    ONE_ORDER = _CLIP, "Walk the parameters and groups in one order on all ranks: use a list or `sorted`, not a set."
    KEEP_NAN = (
        _CLIP,
        "Return NaN or inf where a gradient has one. MAX and Python's `max` drop NaN, so all-reduce `norm.isnan()` "
        "beside the norm.",
    )
    RAISE_TOGETHER = _CLIP, "With `error_if_nonfinite`, test the norm after its all-reduce, and raise on every rank."
    HANDLE_THE_INPUT = _CLIP, "Measure each gradient whole, as the tensor that it is, also with {trigger}."

    # The scaling
    COEFFICIENT_FORMULA = (
        _CLIP,
        "Always scale by `min(1, max_norm / (norm + eps))`, with the `max_norm` that is given. Add `eps` only there.",
    )
    SAME_CLIP = _CLIP, "Give this job the reference's `max_norm` and norm type, and clip the same parameters together."
    SCALE_ALL = (
        _CLIP,
        "Make a list of all the parameters, and multiply each gradient in place, once, on every rank that holds it, by "
        "the coefficient of the whole norm: `grad.mul_(coefficient)`.",
    )
    CLIP_BEFORE_STEP = _STEP, "Move the clip before `optimizer.step()`."
    ONLY_SCALE = _CLIP, "Only multiply the gradients that exist, in place, and return the norm in a new tensor."

    # The gradients
    CLEAR_EVERY_STEP = _STEP, "Call `optimizer.zero_grad()` after every step, also after one that is skipped."
    CLEAR_ONCE = (
        _BACKWARD,
        "Let every microbatch add to the gradients: clear or replace them once a step, not between its "
        "backward passes.",
    )
    DIVIDE_BY_MICROBATCHES = _BACKWARD, "Divide each microbatch's loss by the number of microbatches, once."
    DIVIDE_BY_THIS_WINDOW = _BACKWARD, "Divide by the number of microbatches that the step really has.{or_policy}"
    EXPERTS_DIVIDE_FACTOR = (
        _BACKWARD,
        "After `fully_shard`, call `set_gradient_divide_factor(n)` on the module of {names}, with the number of all "
        "data-parallel ranks as n.",
    )
    DIVIDE_EXPERTS = _BACKWARD, "Divide the gradients of {names} by the number of all data-parallel ranks, as the rest."
    AVERAGE_OVER_RANKS = (
        _BACKWARD,
        "Average {gradients} over {axes}, as `ReduceOp.AVG` does, where they are now summed. Or divide "
        "the loss by that "
        "group's size.",
    )
    AVERAGE_ONCE = (
        _BACKWARD,
        "Average {gradients} over {axes} only once. {wrapper} already does, so take out the other division, or "
        "multiply the loss by that group's size.",
    )
    SCALE_AND_UNSCALE = (
        _CLIP,
        "Keep this order: `scaler.scale(loss).backward()`, `scaler.unscale_(optimizer)`, the clip, "
        "`scaler.step(optimizer)`, `scaler.update()`. Divide by the scale nowhere else.",
    )
    REMOVE_THE_FACTOR = _BACKWARD, "Look for a factor of {factor} on the loss or on {gradients}, and take it out."
    ADD_TO_TP_PLAN = (
        _BACKWARD,
        "Add {modules} to the TP plan as `SequenceParallel()`, or all-reduce the gradients over {axes} "
        "before the clip.",
    )
    SUM_TERMS = (
        _BACKWARD,
        "Before the clip, sum the gradients of {names} over {axes}, with `redistribute` if they are Partial and "
        "otherwise with `dist.all_reduce`.",
    )
    MARK_SEQUENCE_PARALLEL = (
        _BACKWARD,
        "Set `sequence_parallel = True` on {names}, and call `finalize_model_grads`, which then sums them over {axes}.",
    )
    SYNC_WITH_DDP = (
        _BACKWARD,
        "Call the DDP wrapper, not the module inside it, and run the last microbatch's forward and backward outside "
        "`no_sync()`.",
    )
    SYNC_WITH_FSDP2 = (
        _BACKWARD,
        "Put {modules} under `fully_shard`, and call `set_requires_gradient_sync(True)` before the last microbatch.",
    )
    SUM_TIED = _BACKWARD, "Before the clip, all-reduce the gradient of {names} between the stages that hold it."
    ALL_REDUCE = _BACKWARD, "After the last backward pass, average {gradients} over {axes} with `dist.all_reduce`."
    SUM_THE_INPUT = (
        _BACKWARD,
        "Sum the gradient of the input of {layer} over {axes}: split the layer with `ColwiseParallel()`, or pass its "
        "input through an autograd function whose backward calls `dist.all_reduce`.",
    )
    REDUCE_EXPERTS_APART = (
        _BACKWARD,
        "Reduce the gradients of {names} only over ranks that hold the same shard of them.",
    )
    DIVIDE_BY_TOKENS = (
        _BACKWARD,
        'Take each loss with `reduction="sum"`, and divide it by the tokens of the whole step, all-reduced over the '
        "ranks. Multiply by the number of ranks if their gradients are averaged.{or_policy}",
    )
    REDUCE_ONCE = _BACKWARD, "Reduce and divide the gradients once, after the last backward pass."
    WEIGH_ALIKE = _BACKWARD, "Call `backward` once for each microbatch, and scale no gradient between those calls."
    DIVIDE_EVERY_TERM = _BACKWARD, "Divide every term of the loss by the number of microbatches, auxiliary ones too."
    SUM_IN_FP32 = (
        _BACKWARD,
        "Accumulate and reduce the gradients in fp32. Under FSDP2, that is `MixedPrecisionPolicy(reduce_dtype="
        "torch.float32)`, with no copy in 16 bits between microbatches.",
    )
    DIVIDE_FIRST = _BACKWARD, "Divide {gradients} before they are summed over the ranks, or sum them in a wider dtype."
    FREEZE_AGAIN = (
        _BACKWARD,
        "Leave {names} without a gradient: call `requires_grad_(False)` after wrapping if it is frozen, "
        "and set `.grad` "
        "to None in steps that do not use it.",
    )
    KEEP_IN_GRAPH = (
        _BACKWARD,
        "Keep {names} trainable and in the graph: look for `requires_grad_(False)`, `detach()`, a compiled layer after "
        "it, or a checkpoint without `use_reentrant=False`.",
    )
    CLIP_LAST = _CLIP, "Clip once a step, after the last backward pass and after the gradients are reduced."
    CLIP_THEN_TRANSFORM = _CLIP, "Clip the gradients first, and only then transform them, as Muon does."
    TRANSFORM_WHOLE = (
        _STEP,
        "Reduce and gather the whole gradient of {names}, as `.full_tensor()` does, and then transform it.",
    )

    # The update
    START_ALIKE = _BACKWARD, "Seed all ranks alike before you build the model, or `dist.broadcast` its weights."
    SYNC_EVERY_STEP = (
        _BACKWARD,
        "Reduce the gradients in every step. Look for a condition around `no_sync()` or the all-reduce.",
    )
    SAME_MASKS = (
        _BACKWARD,
        "Give ranks that share a batch the same `torch.manual_seed`, wherever they hold the same activations.",
    )
    SKIP_TOGETHER = (
        _STEP,
        "Skip a step if a gradient on any rank is NaN or inf. Go by the whole norm, or all-reduce the flag over all "
        "ranks, pipeline stages too.",
    )
    SKIP_WITHOUT_TRACE = _STEP, "Let only real updates reach `optimizer.step()` and the `step` in its state."
    STEP_ON_ZEROS = _STEP, "Skip only steps whose norm is NaN or inf. Call `optimizer.step()` on a norm of zero too."
    BACK_OFF = _STEP, "Call `scaler.update()` after every step, with a `backoff_factor` below 1."
    SAME_UPDATE = _STEP, "Inside `optimizer.step()`, average the gradients over the ranks once, and do not scale them."

    # The ranks
    SKIP_EMPTY = _CLIP, "Leave a shard with `numel() == 0` out of this rank's part, and still join every collective."
    JOIN_ALWAYS = (
        _CLIP,
        "Make the same collectives in the same order on every rank, whichever gradients it has. A rank with nothing to "
        "add joins with a zero.",
    )
    SAME_COLLECTIVE = (
        _CLIP,
        "Give that collective one dtype, size and reduce op on all ranks, whatever their gradients.",
    )
    ON_THE_DEVICE = _CLIP, "Make that tensor on the gradients' device, with `device=`, also where there is no gradient."
    CONTIGUOUS = _CLIP, "Give the collective `tensor.contiguous()`, and copy the result back."

    # No one change follows from these
    SEE_THE_STACK = None, "Mend the line at which the stack of {ranks} ends. The report has that stack."
    DROP_BITWISE = None, "Nothing, unless you need equal bits. Without --bitwise this passes."
    NARROW_DOWN = (
        None,
        "No known fault fits. Take away one feature or mesh axis at a time until it passes, and see in "
        "report.html which "
        "parameters differ.",
    )

    def __init__(self, call: Call | None, template: str) -> None:
        self.call, self.template = call, template
