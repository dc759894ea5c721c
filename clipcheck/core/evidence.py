"""The forms of evidence for a cause. A `message` or `summary` is quoted from a check or from the ranks."""

import enum
from dataclasses import dataclass
from typing import Literal, NamedTuple

from clipcheck.core.probing import Trigger
from clipcheck.core.rank_states import RankState
from clipcheck.core.verdict import CheckName

Operation = Literal["none", "sum", "max", "first", "norms"]
"""What is done along one mesh axis. With "first" only index 0 counts, and with "norms" the roots are added."""


@dataclass(frozen=True)
class Quoted:
    """The message of a failed check says all that was seen."""

    check: CheckName
    message: str


@dataclass(frozen=True)
class NoAnswer:
    """The ranks went wrong on a probe or a variant."""

    message: str
    summary: str


@dataclass(frozen=True)
class Norms:
    """Each rank returned one of these norms."""

    values: tuple[float | None, ...]
    expected: float


@dataclass(frozen=True)
class Logged:
    """Each rank logged one of these norms."""

    values: tuple[float, ...]
    expected: float | None
    """None if they are set against the returned norms, and those differ between ranks."""
    is_clip_right: bool


@dataclass(frozen=True)
class NoNumber:
    """Something other than a number came back."""

    returned: str


@dataclass(frozen=True)
class OtherValue:
    """A number other than the norm came back."""

    which: Literal["clipped-norm", "coefficient"]
    value: float
    expected: float


@dataclass(frozen=True)
class Nonfinite:
    """A NaN or an infinity in the gradients was mishandled."""

    is_nan: bool
    holders: tuple[int, ...]
    norms: tuple[float | None, ...]


@dataclass(frozen=True)
class Counting:
    """Probes showed how some parameters are counted."""

    operation: Operation | None = None
    """The wrong operation along the cause's axes, if that is the fault."""
    over: Literal["shards", "copies", "tied-stages"] = "shards"
    matches: tuple[tuple[str, ...], ...] = ()
    """Every set of axes whose size would give the count. The first is the cause's."""
    is_every_parameter: bool = False


@dataclass(frozen=True)
class NotCounting:
    """The norm is wrong, and probes of the counting do not say why."""

    message: str
    result: Literal["unprobed", "once", "unfitted", "unpredicted"]
    """With "unpredicted", the related cause was found, but does not give the failing value."""


@dataclass(frozen=True)
class TwoAnswers:
    """Two probes that have the same norm gave these results."""

    first: float
    second: float


@dataclass(frozen=True)
class Constant:
    """Different probes all gave one result."""

    value: float
    p: float


@dataclass(frozen=True)
class WrongRoot:
    """Doubling a probe multiplied the result by `growth`."""

    p: float
    growth: float


@dataclass(frozen=True)
class WrongPower:
    """A probe of 3 and 4 gave the result of another norm."""

    p: float
    acts_as: float
    combines: Literal["elements", "tensors"]
    got: float
    expected: float


@dataclass(frozen=True)
class WrongFormula:
    """A recorded norm is this function of the norms of the parameters."""

    which: Literal["no-root", "sum", "mean", "max", "L2 norm"]
    got: float
    expected: float


@dataclass(frozen=True)
class OtherNormType:
    """A training step's norm is the right one for another p."""

    p: float
    acts_as: float
    got: float
    expected: float


@dataclass(frozen=True)
class Offset:
    """Zero gradients gave this norm."""

    value: float


@dataclass(frozen=True)
class OnlyWith:
    """The same call is right without the trigger."""

    trigger: Trigger
    keywords: tuple[tuple[str, bool], ...]
    seen: Norms | Quoted


@dataclass(frozen=True)
class RoundedNorm:
    """The norm is off by as much as rounding to a narrower format gives."""

    error: float
    bits: Literal[16, 32]


NormEvidence = (
    Norms
    | Logged
    | NoNumber
    | OtherValue
    | Nonfinite
    | TwoAnswers
    | Constant
    | WrongRoot
    | WrongPower
    | WrongFormula
    | OtherNormType
    | Offset
    | OnlyWith
    | RoundedNorm
)


@dataclass(frozen=True)
class Scaling:
    """Every gradient was scaled by `applied`, and the coefficient is `expected`."""

    norm: float
    max_norm: float | None
    eps: float
    expected: float
    applied: float


@dataclass(frozen=True)
class Threshold:
    """The factor has no cap at 1, is wrong only at an unusual max_norm, or fits another max_norm."""

    how: Literal["uncapped", "unusual", "shifted"]
    scaling: Scaling


@dataclass(frozen=True)
class OtherEpsilon:
    """The factor fits another epsilon than the declared one."""

    seen: float
    scaling: Scaling
    only_at_this_scale: bool = False


@dataclass(frozen=True)
class RoundedOrNoEpsilon:
    """Rounding the coefficient and omitting epsilon would give the same factor."""

    scaling: Scaling


@dataclass(frozen=True)
class RoundedElements:
    """Scaled elements are off by as much as rounding to a narrower format gives."""

    error: float


@dataclass(frozen=True)
class IdleCopy:
    """One copy of a gradient was left alone, and others were scaled."""

    message: str


@dataclass(frozen=True)
class OwnNorm:
    """Each parameter, or each rank, was clipped by its own norm."""

    of: Literal["parameter", "rank"]


Extent = Literal["ranks", "parameters", "both"]
"""Which of a cause's fields say where the fault lies."""


@dataclass(frozen=True)
class Unscaled:
    """Some gradients were left alone, and the rest were scaled rightly."""

    extent: Extent


@dataclass(frozen=True)
class ManyFactors:
    """Some gradients were scaled by wrong factors within this range."""

    extent: Extent
    lowest: float
    highest: float
    expected: float


ScalingEvidence = (
    Scaling
    | Threshold
    | OtherEpsilon
    | RoundedOrNoEpsilon
    | RoundedElements
    | IdleCopy
    | OwnNorm
    | Unscaled
    | ManyFactors
)


class Divisor(NamedTuple):
    """A number that a training step divides by."""

    of: Literal["axis", "microbatches", "loss-scale", "scale-change", "earlier-scale-change", "short-window"]
    size: float
    axis: str = ""


@dataclass(frozen=True)
class OffBy:
    """Gradients are a multiple of one device's before the clip."""

    is_every_parameter: bool
    matches: tuple[tuple[Divisor, ...], ...]
    """Every set of divisors whose product is the factor, or its inverse."""
    against: str = "one device"
    step: int = 0
    """The first step in which they are, counted from 0."""


@dataclass(frozen=True)
class LossScales:
    """Each rank has one of these loss scales for the next step."""

    values: tuple[float | None, ...]


@dataclass(frozen=True)
class Dropped:
    """The gradients hold nothing of these microbatches, which are counted from 0."""

    microbatches: tuple[int, ...]
    total: int


@dataclass(frozen=True)
class TokenWeights:
    """Tokens weigh from `lowest` to `highest` times what they do on one device."""

    lowest: float
    highest: float
    means: tuple[str, ...] = ()
    """The values of `Trainer.loss_mean` that give these weights."""
    declared: str = "tokens"


@dataclass(frozen=True)
class MicrobatchWeights:
    """Each microbatch counts so many times, on every rank."""

    weights: tuple[float, ...]


@dataclass(frozen=True)
class PartWeights:
    """The microbatches of the ranks count from `lowest` to `highest` times, by no rule that is known."""

    lowest: float
    highest: float


@dataclass(frozen=True)
class NotCleared:
    """The gradients include those of the step before."""


@dataclass(frozen=True)
class NoRecovery:
    """The step after a skipped one is not finite either."""


@dataclass(frozen=True)
class NoTokens:
    """The gradients are not finite in a step in which some microbatch has no valid token."""


@dataclass(frozen=True)
class ZeroNorm:
    """A step whose gradients are all zero leaves weights that are not finite."""


@dataclass(frozen=True)
class NeedlessSkip:
    """A step, counted from 0, moves no weight, although its gradients are finite."""

    step: int
    norm: float


@dataclass(frozen=True)
class SkipLeavesTraces:
    """The update after a skipped step is wrong, under an optimizer that has a state, and nothing else is."""


@dataclass(frozen=True)
class OtherSchedule:
    """In a step, counted from 0, the loss scale went from `used` to `following`."""

    step: int
    overflowed: bool
    used: float
    following: float
    expected: float | None
    """GradScaler's, or None if the trainer declares a schedule of its own."""


@dataclass(frozen=True)
class KeptIn16Bits:
    """A step in which nothing need round is off as it would be if this were kept in 16 bits."""

    what: Literal["microbatches", "ranks", "clip"]
    message: str


@dataclass(frozen=True)
class EarlierNorm:
    """A step returned the norm of an earlier one. Both are counted from 0."""

    step: int
    earlier: int
    value: float
    expected: float
    clips_by_it: bool = False
    """Whether it was seen in the update, and not in what was returned."""


@dataclass(frozen=True)
class ClippedApart:
    """Pieces of the gradients were each clipped by their own norm. The cause's parameters were not clipped."""

    pieces: Literal["ranks", "groups", "parameters"]
    norms: tuple[float, ...]
    expected: float


@dataclass(frozen=True)
class ClipsByNorm:
    """The gradients are right, and are clipped by the wrong norm that is returned."""

    used: float
    expected: float


@dataclass(frozen=True)
class ClipsAsIf:
    """The gradients are right, and are scaled as if their norm were `used`. The threshold may be at fault instead."""

    used: float
    expected: float
    returns_right_norm: bool


@dataclass(frozen=True)
class ClipsEachMicrobatch:
    """Microbatches were scaled by different factors, and only where the clip is active."""


@dataclass(frozen=True)
class ReturnedMultiple:
    """Every update is right, and the returned norm is a multiple of the true one."""

    matches: tuple[tuple[Divisor, ...], ...]


@dataclass(frozen=True)
class UnclippedUpdate:
    """The weights moved by the gradients as they were before the clip."""


@dataclass(frozen=True)
class StepDiffers:
    """A training step, counted from 0, failed a check."""

    step: int
    message: str
    check: CheckName
    is_optimizer: bool = False
    """Whether the clipped gradients were seen to be right, so that only the optimizer is left."""


Hint = Literal["", "routing", "rounding", "early-clips", "other-inputs", "16-bits", "accumulation"]


@dataclass(frozen=True)
class RunsDiffer:
    """Gradients differ from a reference's, in no way that is known. The hint is what could be the reason."""

    error: float | None
    """The largest distance, as a share of the reference's norm. It is None if some gradient is not finite."""
    hint: Hint = ""


@dataclass(frozen=True)
class UnsummedShards:
    """The shards of a gradient hold only their own rank's samples."""


@dataclass(frozen=True)
class OtherCoefficient:
    """A recorded job has the reference's gradients, and scales them by factors within this range."""

    lowest: float
    highest: float
    expected: float


StepEvidence = (
    OffBy
    | LossScales
    | Dropped
    | TokenWeights
    | MicrobatchWeights
    | PartWeights
    | NotCleared
    | NoRecovery
    | NoTokens
    | ZeroNorm
    | NeedlessSkip
    | SkipLeavesTraces
    | OtherSchedule
    | KeptIn16Bits
    | EarlierNorm
    | UnclippedUpdate
    | StepDiffers
    | UnsummedShards
    | RunsDiffer
    | OtherCoefficient
)


HiddenEvidence = ClippedApart | ClipsByNorm | ClipsAsIf | ClipsEachMicrobatch | ReturnedMultiple


@dataclass(frozen=True)
class RanksLeftOut:
    """The gradients hold nothing from the cause's ranks."""


@dataclass(frozen=True)
class Unreceived:
    """Each rank has only its own part of these microbatches, which are counted from 0."""

    microbatches: tuple[int, ...]
    total: int


@dataclass(frozen=True)
class Rescaled:
    """After each of so many microbatches, what has been accumulated is multiplied by the ratio."""

    ratio: float
    total: int


@dataclass(frozen=True)
class OtherWeight:
    """A contribution counts the cause's factor times as much in its parameters as in the others."""

    matches: tuple[tuple[Divisor, ...], ...] = ()


@dataclass(frozen=True)
class MeanOfMeans:
    """Tokens weigh from `lowest` to `highest` times their mean, since each part is divided by its own count."""

    lowest: float
    highest: float


@dataclass(frozen=True)
class ShortWindow:
    """A step, counted from 1, has fewer microbatches than it is divided by."""

    step: int
    microbatches: int
    full: int


@dataclass(frozen=True)
class Transformed:
    """The clip is given something of this norm, however large the gradients are."""

    norm: float


@dataclass(frozen=True)
class SumOverflows:
    """Every contribution is finite, and their sum is not."""


@dataclass(frozen=True)
class WrongUnscaling:
    """In a step, counted from 1, the loss was scaled by one number, and the gradients are divided by another."""

    step: int
    applied: float
    divided: float


@dataclass(frozen=True)
class ReplicasPart:
    """Replicas of a weight are equal after one step, and differ after a later one. Both are counted from 1."""

    equal_after: int
    apart_after: int


@dataclass(frozen=True)
class UntiedStages:
    """Two stages start from one weight, and each keeps its own gradient of it."""


@dataclass(frozen=True)
class ShardsMoveApart:
    """The shards of a parameter move by multiples of their gradients that are up to so many times apart."""

    spread: float


@dataclass(frozen=True)
class OtherTotal:
    """The gradients of a job and of its reference, as multiples of the mean over their own tokens."""

    ours: float
    theirs: float
    matches: tuple[tuple[Divisor, ...], ...] = ()


@dataclass(frozen=True)
class NormMultiple:
    """A hand-written clip takes the same multiple of the true norm on every rank."""

    ratio: float
    max_norm: float


@dataclass(frozen=True)
class OtherThreshold:
    """The norms to which a job and its reference clip, and their types. Without a clip, it is infinity."""

    ours: float
    theirs: float
    p: float
    other_p: float


@dataclass(frozen=True)
class OtherUpdate:
    """A recorded job has the reference's gradients and optimizer, and moves its weights otherwise."""

    is_parallel: bool


@dataclass(frozen=True)
class TokenlessPass:
    """In a step, counted from 1, only the microbatches that have no token give gradients that are not finite."""

    step: int


@dataclass(frozen=True)
class NotSkipped:
    """A step, counted from 1, applies gradients that are not finite, against its policy or under a loss scale."""

    step: int
    is_declared: bool


@dataclass(frozen=True)
class OtherCount:
    """After a step, counted from 1, Adam's state holds this count of steps. Without a reference, a skip explains it."""

    step: int
    count: int
    expected: int
    has_reference: bool


@dataclass(frozen=True)
class ListedOnce:
    """The clip is given just those parameters that had a gradient in the first step."""


@dataclass(frozen=True)
class InputNotSummed:
    """Going backwards, one layer is the last whose gradients are right, and the other the first that is wrong."""

    last_right: str
    first_wrong: str


@dataclass(frozen=True)
class TermGrows:
    """Beside the others, one term of the loss weighs as much more as the job has more microbatches."""

    microbatches: int
    in_reference: int


@dataclass(frozen=True)
class TransformedInParts:
    """Both runs transform their gradients. Only those that the job's optimizer splits between ranks are wrong."""


@dataclass(frozen=True)
class NormsAveraged:
    """The norm is the mean of those that the ranks get from their own gradients."""

    returned: float
    expected: float


PassEvidence = (
    InputNotSummed
    | TermGrows
    | TransformedInParts
    | NormsAveraged
    | TokenlessPass
    | NotSkipped
    | OtherCount
    | ListedOnce
    | RanksLeftOut
    | Unreceived
    | Rescaled
    | OtherWeight
    | MeanOfMeans
    | ShortWindow
    | Transformed
    | SumOverflows
    | WrongUnscaling
    | ReplicasPart
    | UntiedStages
    | ShardsMoveApart
    | OtherTotal
    | NormMultiple
    | OtherThreshold
    | OtherUpdate
)


class Trait(enum.Enum):
    """What can set some ranks apart from the others."""

    NO_GRADIENTS = enum.auto()
    EMPTY_SHARD = enum.auto()
    MISSING_GRADIENT = enum.auto()


@dataclass(frozen=True)
class Endings:
    """The ranks raised, hung or died."""

    summary: str
    culprit: RankState
    trait: Trait | None
    """What is true of the cause's ranks, and of no others."""
    has_survivors: bool = False
    """Some rank returned, or waits in a collective."""


@dataclass(frozen=True)
class Refused:
    """A GPU or NCCL refused a tensor that the CPU and gloo would take."""

    what: Literal["cpu-tensor", "mixed-devices", "not-contiguous"]
    summary: str
    trait: Trait | None
    has_survivors: bool = False


@dataclass(frozen=True)
class Mismatch:
    """Simulated ranks found that they disagree on a collective."""

    summary: str


@dataclass(frozen=True)
class LeftWaiting:
    """The cause's ranks raised where they may, and these wait for them."""

    waiting: tuple[RankState, ...]


RankEvidence = Endings | Refused | Mismatch | LeftWaiting

Evidence = (
    Quoted
    | NoAnswer
    | Counting
    | NotCounting
    | NormEvidence
    | ScalingEvidence
    | StepEvidence
    | HiddenEvidence
    | PassEvidence
    | RankEvidence
)
