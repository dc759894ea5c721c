"""Why something was not judged, and notes on what was, as data. `reports.remark_text` puts them into words."""

import enum
from dataclasses import dataclass

from clipcheck.core.endings import Ending


class Why(enum.StrEnum):
    """The kinds of reason for which a job or an audit is not judged in full."""

    # The recording's files
    LOST_PARTS = enum.auto()
    STRAY_PROCESSES = enum.auto()
    RECORDER_FAILED = enum.auto()
    RECORDER_NOT_LOADED = enum.auto()
    STEPS_UNSEEN = enum.auto()
    NO_OPTIMIZER_STEP = enum.auto()
    ENDED_EARLY = enum.auto()
    NOT_SIMULATED = enum.auto()
    NO_ENDING = enum.auto()
    MISSING_RANKS = enum.auto()
    ONLY_REPLAYS = enum.auto()

    # Its training
    UNINITIALISED = enum.auto()
    NO_GRADIENTS = enum.auto()
    NO_UPDATE = enum.auto()
    NO_MORE_UPDATES = enum.auto()
    WEIGHTS_NOT_FINITE = enum.auto()
    MAYBE_REPLICAS = enum.auto()
    ALWAYS_ZERO = enum.auto()
    EACH_TRAINS_ALONE = enum.auto()

    # Its backward passes and updates
    NOT_CONTRIBUTIONS = enum.auto()
    UNEQUAL_WEIGHTS = enum.auto()
    OTHER_FACTOR = enum.auto()
    ALWAYS_DISCARDS = enum.auto()
    REDUCTION_UNSEEN = enum.auto()

    # Its clip
    NAMED_CLIP_NOT_CALLED = enum.auto()
    CLIP_IDLE = enum.auto()
    NO_CLIP_ACTED = enum.auto()
    CLIP_IDLE_IN_PROBE = enum.auto()
    CLIP_LATE = enum.auto()
    CLIP_UNREAD = enum.auto()
    CLIP_WITHOUT_LIMIT = enum.auto()
    NORM_IN_16_BITS = enum.auto()
    LARGE_PARTIAL_TERMS = enum.auto()
    UNCLIPPED_BY_PLACEMENT = enum.auto()
    CLIPPED_APART_BY_PLACEMENT = enum.auto()

    # Its comparison with a reference
    REFERENCE_WITHOUT_STEPS = enum.auto()
    REFERENCE_SKIPPED = enum.auto()
    REFERENCE_REPLICAS_DIFFER = enum.auto()
    REFERENCE_CLIP_WRONG = enum.auto()
    OTHER_OVERFLOWS = enum.auto()
    NOTHING_MATCHED = enum.auto()
    LACKS_PARAMETERS = enum.auto()
    EXTRA_PARAMETERS = enum.auto()
    OTHER_PARAMETERS = enum.auto()
    OTHER_SIZE = enum.auto()
    OTHER_WEIGHTS = enum.auto()
    OTHER_PLAIN_SHARDS = enum.auto()
    OTHER_SAMPLES = enum.auto()
    RANDOM_FORWARD = enum.auto()
    BATCH_NORM = enum.auto()
    STEPS_NOT_COMPARED = enum.auto()
    STEPS_AFTER_A_FAULT = enum.auto()
    STALLED_SUMS = enum.auto()
    CLIP_NOT_FOUND = enum.auto()
    LIMIT_IN_16_BITS = enum.auto()
    ONLY_NORMS = enum.auto()
    UPDATE_TOO_SMALL = enum.auto()
    TOO_SENSITIVE = enum.auto()

    # Aligning
    SHARDS_UNKNOWN = enum.auto()
    SHARDS_GUESSED = enum.auto()
    ALIGNING_FAILED = enum.auto()
    WEIGHTS_NOT_FOLLOWED = enum.auto()
    BATCHES_NOT_FOLLOWED = enum.auto()
    LARGER_BATCHES_NOT_FOLLOWED = enum.auto()
    LOADED_LATE = enum.auto()
    OTHER_STATE = enum.auto()
    MATCHED_BY_ORDER = enum.auto()
    SEQUENCE_ORDER_GUESSED = enum.auto()
    MISLED = enum.auto()
    MISLED_BY_SIZE = enum.auto()
    LOSS_IS_A_SUM = enum.auto()
    STORED_IN_WORDS = enum.auto()

    # An audit
    NOT_CLIPPABLE = enum.auto()
    NOT_FINITE = enum.auto()
    REFERENCE_NOT_FINITE = enum.auto()
    ALL_ZERO = enum.auto()
    ALREADY_CLIPPED = enum.auto()
    ONLY_WITHIN_WORST_CASE = enum.auto()

    # The reason of another run, which keeps its remedy
    IN_FURTHER_RUN = enum.auto()
    IN_FOLLOWING_RUN = enum.auto()
    IN_PROBE = enum.auto()
    IN_DOUBT = enum.auto()

    # What only another reason cites
    STARTS_APART = enum.auto()
    REPLICAS_PARTED = enum.auto()
    DRIFTED = enum.auto()
    RANK_RAISED = enum.auto()
    WEIGHTS_NOT_KEPT = enum.auto()
    ENDED_WITH_WEIGHTS = enum.auto()
    ENDED_WITH_BATCHES = enum.auto()
    CANNOT_FEED = enum.auto()
    OTHER_SAMPLES_REMAIN = enum.auto()


class Noted(enum.StrEnum):
    """The kinds of note on how far a verdict reaches."""

    JUDGED_ALONE = enum.auto()
    COMPARED = enum.auto()
    ENDED_LATER = enum.auto()
    SIMULATED = enum.auto()

    # What a pass has checked
    CHECKED_REPLICAS = enum.auto()
    CHECKED_WEIGHTS = enum.auto()
    CHECKED_COUNTING = enum.auto()
    CHECKED_TOKENS = enum.auto()
    CHECKED_CLIP = enum.auto()
    CHECKED_CLIP_BY_HAND = enum.auto()
    CHECKED_CLIP_BY_VALUE = enum.auto()
    CHECKED_UPDATE = enum.auto()
    TOTAL_OF_TOKENS = enum.auto()
    TOTAL_OF_LOSSES = enum.auto()
    TOTAL_VARIES = enum.auto()
    NEVER_TRAINED = enum.auto()
    FROZEN = enum.auto()
    NEEDS_PARITY = enum.auto()

    # The backward passes and updates
    NO_CONTRIBUTIONS = enum.auto()
    REPLAYED = enum.auto()
    UPDATED_IN_BACKWARD = enum.auto()
    WEIGHTS_BLURRED = enum.auto()
    DISCARDED = enum.auto()
    GRADIENTS_THROWN_AWAY = enum.auto()
    WEIGHED_BY_TOKENS = enum.auto()
    SCALED_APART = enum.auto()
    LOSS_UNREAD = enum.auto()
    LOSS_WEIGHS_TOKENS = enum.auto()
    FURTHER_LOSS_TERMS = enum.auto()
    MEAN_OF_MEANS_DECLARED = enum.auto()
    SHORT_WINDOW_DECLARED = enum.auto()
    SHORT_WINDOW_AHEAD = enum.auto()
    ACCUMULATES_ALIKE = enum.auto()
    REDUCES_INSIDE = enum.auto()
    OTHER_RATE = enum.auto()
    SUMS_IN_16_BITS = enum.auto()
    SCALE_KEPT = enum.auto()
    OTHER_OPTIMIZER = enum.auto()
    SKIPPED = enum.auto()

    # The bound
    BOUND_DERIVED = enum.auto()
    BOUND_WITH_KINKS = enum.auto()
    BOUND_IN_FLOAT8 = enum.auto()
    BOUND_BY_NUDGE = enum.auto()
    BOUND_BY_ANGLE = enum.auto()
    NUDGE_MEASURED = enum.auto()

    # The clip
    CLIPS_LATE = enum.auto()
    CLIPS_EARLY_TOO = enum.auto()
    HAS_NO_CLIP = enum.auto()
    CLIP_PASSED = enum.auto()
    NO_NORM_CLIP = enum.auto()
    UNKNOWN_CLIP = enum.auto()
    NO_NORM_RETURNED = enum.auto()
    NO_GRADIENT_GIVEN = enum.auto()
    PROBED = enum.auto()
    UNCLIPPED = enum.auto()
    CLIPPED_APART = enum.auto()
    NORM_ESTIMATED = enum.auto()
    UNPLACED = enum.auto()

    # Aligning
    COMPARED_AS_RAN = enum.auto()
    GIVEN_WEIGHTS = enum.auto()
    FED_BY_LOADER = enum.auto()
    FED_AT_MODEL = enum.auto()
    RESIZED = enum.auto()
    ONE_STREAM = enum.auto()
    LOSS_DIVIDED = enum.auto()
    SHARDS_FOUND = enum.auto()
    STORED_IN_WORDS = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Remark:
    """What a reason or a note is about. Each kind fills only the fields that it needs."""

    names: tuple[str, ...] = ()
    """Of parameters, axes or files."""
    other_names: tuple[str, ...] = ()
    steps: tuple[int, ...] = ()
    other_steps: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()
    numbers: tuple[float, ...] = ()
    job: str = ""
    """The name of a run, which is usually the reference."""
    path: str = ""
    quoted: str = ""
    """A name or an error, as it was found."""
    ending: Ending | None = None


@dataclass(frozen=True)
class Reason(Remark):
    """Why something was not judged."""

    why: Why
    because: "Reason | None" = None


@dataclass(frozen=True)
class Note(Remark):
    """Something that a reader of a verdict should know, and that fails nothing."""

    kind: Noted
