"""Chooses the fix for a cause, and words it for the job's parameters, axes and wrapper."""

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Basis, Cause, CauseKind
from clipcheck.core.probing import Trigger
from clipcheck.core.recording_format import MEAN_OF_MEANS, SHORT_WINDOW
from clipcheck.core.scripts import Call, Script, Wrapper
from clipcheck.core.text import name_ranks
from clipcheck.reports.cause_text.fix_text import Fix
from clipcheck.reports.cause_text.phrases import axis_product, some, trigger_name
from clipcheck.reports.cause_text.steps import multiple

_BY_KIND = {
    CauseKind.UNDER_COUNTED: Fix.SUM_NOT_AVERAGE,
    CauseKind.MISCOUNTED: Fix.COUNT_EACH_ONCE,
    CauseKind.LEFT_OUT: Fix.GIVE_ALL,
    CauseKind.REDUCE_OP: Fix.RIGHT_REDUCE_OP,
    CauseKind.PARTIAL_NOT_SUMMED: Fix.ADD_PARTIALS_FIRST,
    CauseKind.EXPONENT: Fix.NORM_FORMULA,
    CauseKind.SIGN: Fix.NORM_FORMULA,
    CauseKind.CONSTANT: Fix.NORM_FORMULA,
    CauseKind.STALE: Fix.KEEP_NO_STATE,
    CauseKind.OVERFLOW: Fix.WIDEN,
    CauseKind.UNDERFLOW: Fix.WIDEN,
    CauseKind.PRECISION: Fix.WIDEN,
    CauseKind.EPSILON: Fix.COEFFICIENT_FORMULA,
    CauseKind.THRESHOLD: Fix.COEFFICIENT_FORMULA,
    CauseKind.NONFINITE_SCALING: Fix.COEFFICIENT_FORMULA,
    CauseKind.NOT_SCALED: Fix.SCALE_ALL,
    CauseKind.SCALED_TWICE: Fix.SCALE_ALL,
    CauseKind.UNEVEN: Fix.SCALE_ALL,
    CauseKind.SIDE_EFFECT: Fix.ONLY_SCALE,
    CauseKind.LOCAL_LOGGED: Fix.LOG_THE_WHOLE,
    CauseKind.NO_NORM: Fix.RETURN_THE_NORM,
    CauseKind.OTHER_VALUE: Fix.RETURN_THE_NORM,
    CauseKind.RANK_ROUNDING: Fix.ONE_ORDER,
    CauseKind.UNREPEATABLE: Fix.ONE_ORDER,
    CauseKind.SET_ORDER: Fix.ONE_ORDER,
    CauseKind.NAN_LOST: Fix.KEEP_NAN,
    CauseKind.RAISES_UNEVENLY: Fix.RAISE_TOGETHER,
    CauseKind.NONFINITE_IGNORED: Fix.RAISE_TOGETHER,
    CauseKind.TRIGGER: Fix.HANDLE_THE_INPUT,
    CauseKind.MISSING_COLLECTIVE: Fix.SUM_THE_INPUT,
    CauseKind.LOSS_TERM: Fix.DIVIDE_EVERY_TERM,
    CauseKind.TRANSFORMED_EARLY: Fix.TRANSFORM_WHOLE,
    CauseKind.WEIGHTS_DIFFER: Fix.START_ALIKE,
    CauseKind.DROPOUT_DIFFERS: Fix.SAME_MASKS,
    CauseKind.SHARDS_MIXED: Fix.REDUCE_EXPERTS_APART,
    CauseKind.STRAY_GRADIENT: Fix.FREEZE_AGAIN,
    CauseKind.LOST_GRADIENT: Fix.KEEP_IN_GRAPH,
    CauseKind.MICROBATCHES_DROPPED: Fix.CLEAR_ONCE,
    CauseKind.TOKEN_WEIGHTING: Fix.DIVIDE_BY_TOKENS,
    CauseKind.NOT_THE_GRADIENT: Fix.CLIP_THEN_TRANSFORM,
    CauseKind.REDUCTION_OVERFLOW: Fix.DIVIDE_FIRST,
    CauseKind.OVERFLOW_DISAGREEMENT: Fix.SKIP_TOGETHER,
    CauseKind.NONFINITE_STEP: Fix.SKIP_TOGETHER,
    CauseKind.LOSS_SCALE_SCHEDULE: Fix.BACK_OFF,
    CauseKind.CLIPPED_EARLY: Fix.CLIP_LAST,
    CauseKind.CLIPPED_BEFORE_UNSCALE: Fix.SCALE_AND_UNSCALE,
    CauseKind.UNSCALED_TWICE: Fix.SCALE_AND_UNSCALE,
    CauseKind.SCALED_NORM: Fix.SCALE_AND_UNSCALE,
    CauseKind.UPDATE_FACTOR: Fix.SAME_UPDATE,
    CauseKind.STEP_COUNT: Fix.SKIP_WITHOUT_TRACE,
    CauseKind.RAISES: Fix.SEE_THE_STACK,
    CauseKind.STUCK: Fix.SEE_THE_STACK,
    CauseKind.CRASH: Fix.SEE_THE_STACK,
    CauseKind.DEADLOCK: Fix.JOIN_ALWAYS,
    CauseKind.DAMAGE: Fix.JOIN_ALWAYS,
    CauseKind.MISMATCHED_COLLECTIVE: Fix.SAME_COLLECTIVE,
    CauseKind.WRONG_DEVICE: Fix.ON_THE_DEVICE,
    CauseKind.NON_CONTIGUOUS_COLLECTIVE: Fix.CONTIGUOUS,
    CauseKind.NOT_BITWISE: Fix.DROP_BITWISE,
    CauseKind.UNEXPLAINED: Fix.NARROW_DOWN,
}
_BY_EVIDENCE: dict[type, Fix] = {
    ev.NotCleared: Fix.CLEAR_EVERY_STEP,
    ev.NoRecovery: Fix.CLEAR_EVERY_STEP,
    ev.EarlierNorm: Fix.USE_THIS_NORM,
    ev.NoTokens: Fix.DIVIDE_BY_TOKENS,
    ev.TokenlessPass: Fix.DIVIDE_BY_TOKENS,
    ev.Rescaled: Fix.REDUCE_ONCE,
    ev.MicrobatchWeights: Fix.WEIGH_ALIKE,
    ev.PartWeights: Fix.WEIGH_ALIKE,
    ev.ShortWindow: Fix.DIVIDE_BY_THIS_WINDOW,
    ev.WrongUnscaling: Fix.SCALE_AND_UNSCALE,
    ev.SkipLeavesTraces: Fix.SKIP_WITHOUT_TRACE,
    ev.NeedlessSkip: Fix.STEP_ON_ZEROS,
    ev.UnclippedUpdate: Fix.CLIP_BEFORE_STEP,
    ev.ReplicasPart: Fix.SYNC_EVERY_STEP,
    ev.UntiedStages: Fix.SUM_TIED,
    ev.RanksLeftOut: Fix.ALL_REDUCE,
    ev.OtherThreshold: Fix.SAME_CLIP,
    ev.OtherCoefficient: Fix.SAME_CLIP,
    ev.NormsAveraged: Fix.SUM_NOT_AVERAGE,
    ev.NormMultiple: Fix.COUNT_EACH_ONCE,
    ev.ClipsByNorm: Fix.COUNT_EACH_ONCE,
}
_BY_TRIGGER = {
    Trigger.PARTIAL_AVG: Fix.ADD_PARTIALS_FIRST,
    Trigger.PARTIAL_EXTREME: Fix.ADD_PARTIALS_FIRST,
    Trigger.GENERATOR: Fix.SCALE_ALL,
    Trigger.STRING_NORM: Fix.NORM_FORMULA,
    Trigger.NORM_ORDER: Fix.NORM_FORMULA,
    Trigger.HISTORY: Fix.KEEP_NO_STATE,
    Trigger.THRESHOLD: Fix.COEFFICIENT_FORMULA,
    Trigger.FROZEN: Fix.GIVE_ALL,
}
_POLICIES: dict[type, str] = {ev.MeanOfMeans: MEAN_OF_MEANS, ev.ShortWindow: SHORT_WINDOW}
_CALLS = {Call.BACKWARD: "The backward pass", Call.CLIP: "The clip", Call.STEP: "The optimizer's step"}


def choose(cause: Cause, script: Script) -> Fix:
    """Return the change that mends a cause."""
    if cause.kind is not CauseKind.UNEXPLAINED and type(cause.evidence) in _BY_EVIDENCE:
        return _BY_EVIDENCE[type(cause.evidence)]
    match cause.kind, cause.evidence:
        case CauseKind.GRADIENT_FACTOR, _:
            return _for_factor(cause, script)
        case CauseKind.NEVER_SUMMED, _:
            return _for_missing_sum(cause, script)
        case CauseKind.NEVER_REDUCED, _:
            return _for_local_norm(cause, script)
        case CauseKind.OVER_COUNTED, ev.Counting(over="tied-stages"):
            return Fix.COUNT_TIED_ONCE
        case CauseKind.OVER_COUNTED, _:
            return Fix.COUNT_COPIES_ONCE if cause.axes else Fix.COUNT_EACH_ONCE
        case CauseKind.LEFT_OUT, ev.Counting(operation="first"):
            return Fix.COUNT_ON_EVERY_RANK
        case CauseKind.TRIGGER | CauseKind.REDUCE_OP, ev.OnlyWith(trigger=trigger) if trigger in _BY_TRIGGER:
            return _BY_TRIGGER[trigger]
        case CauseKind.PRECISION, ev.KeptIn16Bits(what="microbatches" | "ranks"):
            return Fix.SUM_IN_FP32
        case CauseKind.NOT_SCALED, ev.Quoted():
            return Fix.CLIP_BEFORE_STEP
        case CauseKind.UPDATE_FACTOR, _ if cause.factor == 0:
            return Fix.STEP_ON_ZEROS
        case CauseKind.RAISES, ev.Endings(trait=ev.Trait.EMPTY_SHARD):
            return Fix.SKIP_EMPTY
        case CauseKind.RAISES, ev.Endings(trait=ev.Trait.NO_GRADIENTS | ev.Trait.MISSING_GRADIENT):
            return Fix.JOIN_ALWAYS
        case CauseKind.UNEXPLAINED, ev.RunsDiffer(hint="early-clips"):
            return Fix.CLIP_LAST
    return _BY_KIND[cause.kind]


def _for_factor(cause: Cause, script: Script) -> Fix:
    """Several numbers of the step may give the factor. The first is the likeliest."""
    matches = getattr(cause.evidence, "matches", ())
    divisors = matches[0] if matches else ()
    kinds = {divisor.of for divisor in divisors}
    is_large = abs(cause.factor or 0) > 1
    is_of_some = bool(cause.parameters) and not getattr(cause.evidence, "is_every_parameter", False)
    if kinds & {"loss-scale", "scale-change", "earlier-scale-change"}:
        return Fix.SCALE_AND_UNSCALE
    if "short-window" in kinds:
        return Fix.DIVIDE_BY_THIS_WINDOW
    if kinds == {"microbatches"}:
        return Fix.DIVIDE_BY_MICROBATCHES
    if kinds != {"axis"}:
        return Fix.REMOVE_THE_FACTOR
    if is_large and is_of_some:
        is_under_fsdp2 = Wrapper.FSDP2 in script.wrappers or not script.sites
        if is_under_fsdp2 and "Shard" in cause.placement:
            return Fix.EXPERTS_DIVIDE_FACTOR
        if cause.axes != ("tp",):
            return Fix.DIVIDE_EXPERTS
    return Fix.AVERAGE_OVER_RANKS if is_large else Fix.AVERAGE_ONCE


def _for_missing_sum(cause: Cause, script: Script) -> Fix:
    if cause.axes == ("pp",):
        return Fix.SUM_TIED
    if cause.axes == ("tp",):
        if Wrapper.MEGATRON in script.wrappers:
            return Fix.MARK_SEQUENCE_PARALLEL
        are_norms = bool(cause.parameters) and all("norm" in name or "ln" in name for name in cause.parameters)
        return Fix.ADD_TO_TP_PLAN if are_norms and "tp" not in cause.placement else Fix.SUM_TERMS
    if Wrapper.DDP in script.wrappers or (cause.axes == ("ddp",) and not script.sites):
        return Fix.SYNC_WITH_DDP
    return Fix.SYNC_WITH_FSDP2 if Wrapper.FSDP2 in script.wrappers else Fix.ALL_REDUCE


def _for_local_norm(cause: Cause, script: Script) -> Fix:
    if "pp" in cause.axes:
        return Fix.REDUCE_OVER_STAGES
    if Wrapper.FSDP1 in script.wrappers:
        return Fix.CLIP_WITH_FSDP1
    is_inside_step = isinstance(cause.evidence, ev.ShardsMoveApart)
    if Wrapper.FSDP2 in script.wrappers and not is_inside_step and not cause.placement.startswith("plain"):
        return Fix.CLIP_DTENSORS
    return Fix.REDUCE_THE_NORM


def _fits_microbatches(cause: Cause) -> bool:
    return any(
        [divisor.of for divisor in match] == ["microbatches"] for match in getattr(cause.evidence, "matches", ())
    )


def fix_words(cause: Cause, script: Script) -> str:
    """Return what to change, in a sentence or two."""
    modules = list(dict.fromkeys(name.rpartition(".")[0] or name for name in cause.parameters))
    is_of_all = not cause.parameters or getattr(cause.evidence, "is_every_parameter", False)
    policy = _POLICIES.get(type(cause.evidence))
    fix = choose(cause, script)
    template = fix.template
    if cause.kind is CauseKind.GRADIENT_FACTOR and fix is not Fix.DIVIDE_BY_MICROBATCHES and _fits_microbatches(cause):
        template += f" Otherwise: {Fix.DIVIDE_BY_MICROBATCHES.template}"
    words = template.format(
        names="every parameter" if is_of_all else some(cause.parameters),
        modules="the model" if is_of_all else some(modules),
        gradients="the gradients" if is_of_all else f"the gradients of {some(cause.parameters)}",
        axes=axis_product(cause.axes) or "the ranks",
        ranks=name_ranks(cause.ranks) if cause.ranks else "the failing rank",
        factor=multiple(cause),
        wrapper=min(script.wrappers, default="The wrapper"),
        layer=f"`{cause.evidence.last_right}`" if isinstance(cause.evidence, ev.InputNotSummed) else "",
        trigger=trigger_name(cause.evidence) if isinstance(cause.evidence, ev.OnlyWith) else "that input",
        or_policy=f" If it is meant as it is, add --policy {policy}." if policy else "",
    )
    return f"In the reference: {words}" if Basis.REFERENCE in cause.bases else words


def site_words(cause: Cause, script: Script) -> str:
    """Return where the call in question is, as in 'The clip is at train.py:42.', or nothing if that is not known."""
    call = Call.STEP if isinstance(cause.evidence, ev.ShardsMoveApart) else choose(cause, script).call
    if call is None or call not in script.sites or Basis.REFERENCE in cause.bases:
        return ""
    return f"{_CALLS[call]} is at {script.sites[call]}."
