"""The records in a recording. docs/formats.md describes the files.

A later version may add fields that have defaults, and kinds of line. Anything else needs a new FORMAT.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from clipcheck.core.declarations import Declarations, DeclaredShard, Rename
from clipcheck.core.pieces import SIDE, Piece
from clipcheck.core.remarks import Note, Reason

FORMAT = 1

LAUNCH_FILE, ENDING_FILE, NOT_LOADED_FILE = "launch.json", "ending.json", "not-loaded.txt"
REFUSED_FILE = "refused.txt"
"""A process that cannot do what it was asked says why in this file, and ends. That is an error of the command."""
UNRECORDED_FILE = "unrecorded.txt"
"""This says why a job was stopped before its steps: none of them could have been seen."""
HOOKED_FILE = "hooked"
"""This shows that some process has imported torch, and has the recorder's hooks in it."""
LOOKED_FOR_GPUS_FILE, COUNTED_GPUS_FILE = "looked-for-gpus", "counted-gpus"
ALIGNMENT_FILE = "alignment.json"
NAMES_FILE = "names.json"
"""In a folder of whole weights, this gives the file of each name."""
LAUNCH_VARIABLE = "PYTHON_CLIPCHECK_RECORDING"
"""This variable tells a job's processes the folder of their launch. DeepSpeed's launcher passes on such names."""
FIRST_STEPS = 3
NORMS = (2.0, 1.0, math.inf)
"""Where a clip does not say which norm it takes, all of these are recorded."""
NO_CLIP = "none"
"""As the name of the clip, this says that the job has none."""
CPU_UNLESS_NEEDED = "cpu unless needed"
MEAN_OF_MEANS, SHORT_WINDOW, SKIP_NONFINITE = POLICIES = ("mean-of-means", "short-window", "skip-nonfinite")
"""What a user can declare to be meant."""
CROSS_ENTROPY, UNREAD_LOSS = "cross-entropy", "unread"


@dataclass(frozen=True)
class Settings:
    """What the job's processes are asked to do."""

    steps: int | None = None
    every: int | None = None
    clip: str | None = None
    declared: Declarations = field(default_factory=Declarations)
    keep_weights: bool = False
    start_from: str | None = None
    """A folder of whole weights, which are loaded before the first forward pass."""
    nudge: float = 0.0
    """Every weight is then moved by this share of itself."""
    device: str = ""
    """One of "sim", "cpu", "cuda", CPU_UNLESS_NEEDED or, to leave the job as it is, nothing."""
    gpus: int = 0
    """How many simulated GPUs a process sees, unless its node has more ranks."""
    trial: str = ""
    """The private folder that holds the instructions for a run that `check` or `parity` changes."""
    probes: bool = False
    """Whether a probe follows the steps."""
    policies: tuple[str, ...] = ()

    @property
    def named_clip(self) -> str:
        """The function that the user has named as the clip, if any."""
        return "" if self.clip in (None, NO_CLIP) else str(self.clip)


@dataclass(frozen=True)
class Launch:
    """One run of a command on one node."""

    format: int
    clipcheck: str
    command: tuple[str, ...]
    directory: str
    host: str
    started: str
    settings: Settings


@dataclass(frozen=True)
class Process:
    """The first line of a rank's file."""

    rank: int
    world_size: int
    started: float
    versions: dict[str, str]
    backend: str = ""


@dataclass(frozen=True)
class Block:
    """Where the summaries of some pieces lie in the rank's binary file."""

    offset: int
    count: int
    norms: tuple[float, ...] = (2.0,)
    """The types of norm whose powers each row holds."""
    is_wide: bool = False
    """Whether the sketches are in float64."""
    terms: tuple[tuple[int, int], ...] = ()
    """For each small Partial term, its row, and the offset of all its elements in float64."""


@functools.cache
def row_type(norms: int, is_wide: bool) -> np.dtype:
    """Return the type of one row of a block."""
    return np.dtype(
        [
            ("piece", "<u4"),
            ("has_checksum", "?"),
            ("is_constant", "?"),
            ("checksum", "<u8"),
            ("torch_error", "<f4"),
            ("powers", "<f8", (norms,)),
            ("sketch", "<f8" if is_wide else "<f4", (SIDE * SIDE,)),
        ]
    )


@dataclass(frozen=True)
class ClipCall:
    """One call of a clip."""

    function: str
    pieces: tuple[int, ...]
    """The gradients that it was given."""
    max_norm: float | None = None
    """Infinity if it only measures, and None if that could not be read."""
    norm_type: float | None = None
    norm: float | None = None
    """This rank's value of the norm that it returned, or was given."""
    is_given: bool = False
    """Whether the norm was an argument. Several such calls may then share one."""
    reduction: str = ""
    """If the norm is a Partial DTensor, how its terms are joined: "norm", "sum", "avg" or "max"."""
    team: int | None = None
    loss_scale: float = 1.0
    """The scale that the gradients carried. They are recorded without it."""


@dataclass
class Passes:
    """What was seen of one step's forward and backward passes."""

    backwards: int = 0
    rows: list[int] = field(default_factory=list)
    """A hash of each row of the input."""
    trimmed_rows: list[tuple[int, int, int]] = field(default_factory=list)
    """For each row of ids: its hash, and those without what could be padding at its end, and at its start."""
    short_rows: list[tuple[int, int]] = field(default_factory=list)
    """For a row that is too short to be trimmed by one id there: its hash, and one with that id gone all the same."""
    bags: list[int] = field(default_factory=list)
    """For each input, a sum of hashes of its elements, in which their order plays no part."""
    token_weights: list[tuple[float, float]] = field(default_factory=list)
    """For each backward pass through a cross-entropy, the weight of one token and that of all."""
    dtypes: list[str] = field(default_factory=list)
    has_kinks: bool = False
    has_routing: bool = False
    has_batch_norm: bool = False
    is_random: bool = False
    loss_scale: float = 1.0
    early_clips: int = 0
    """How many clips were followed by a further backward pass."""
    has_float8: bool = False
    replays: int = 0
    """How many more backward passes were replayed from a CUDA graph, of which nothing shows."""
    rows_by_backward: list[tuple[int, int]] = field(default_factory=list)
    """How many of `rows`, and of `bags`, there were when each backward pass began."""


@dataclass(frozen=True)
class LossTerm:
    """The weight that one loss function's tokens or samples have in a backward pass, with any loss scale."""

    kind: str
    dtype: str
    weight: float
    """That of one token, or of the heaviest."""
    total: float
    count: int | None = None
    """How many tokens have that weight. None if they differ, or cannot be seen."""
    targets: int = 0
    """A hash of the labels."""
    classes: int = 0


@dataclass(frozen=True)
class BackwardPass:
    """What one backward pass gave the parameters. An update in its midst splits it over lines with one index."""

    step: int
    index: int
    offset: int = 0
    count: int = 0
    """Where its rows lie in the rank's binary file."""
    is_asked: bool = False
    """Whether it was `torch.autograd.grad`, whose results the job may use as it likes."""
    losses: tuple[LossTerm, ...] = ()
    means: tuple[float, ...] = ()
    """The weight in its loss of each mean over a whole tensor, such as an auxiliary term."""
    loss_value: float | None = None
    inputs: int = 0
    """A hash of what entered the model since the pass before."""
    follows_clip: bool = False
    adds_to_nonfinite: bool = False
    """Whether a gradient still held NaN or infinity when it began."""
    has_free_input: bool = False
    """Whether it also gives a gradient to something that is no parameter."""
    may_rescale: bool = False
    """Whether its graph has compiled code, or a hook of the job's own, that could scale a gradient."""
    functions: tuple[tuple[str, float, float], ...] = ()
    """Each autograd function of the job's own, with the sum of the squares of what it got, and of what it gave."""


CONTRIBUTION_ROW = np.dtype([("contributor", "<u4"), ("power", "<f8"), ("sketch", "<f4", (SIDE * SIDE,))])


@dataclass(frozen=True)
class Contributor:
    """The parameter that the rows with one number are of, in one step."""

    step: int
    number: int
    name: str
    mesh: str
    shape: tuple[int, ...]
    size: int
    """How many of the parameter's elements a row stands for."""
    dtype: str
    is_kept: bool = False
    """Whether it is only that part of a contribution which lies in the shard that this rank keeps."""
    is_rescaled: bool = False
    """Whether a hook of the job's, or a constant factor, comes just before the parameter."""


@dataclass(frozen=True)
class Group:
    """One of an optimizer's groups of parameters."""

    pieces: tuple[int, ...]
    settings: dict[str, float] = field(default_factory=dict)
    """Such as `lr` and `weight_decay`."""
    count: int = 0
    """How many steps the optimizer's state has counted, with this one. It is 0 if that does not show."""


@dataclass(frozen=True)
class Update:
    """One step of one optimizer. A step of training has one or more."""

    step: int
    passes: Passes
    device: str = ""
    weights: Block | None = None
    before: Block | None = None
    consumed: Block | None = None
    found_by: Literal["clip", "norm", "backward", ""] = ""
    """When `before` was taken: as a clip was called, as a norm was computed, or after the last backward pass."""
    clips: tuple[ClipCall, ...] = ()
    clips_overlap: bool = False
    clip_value: float | None = None
    """The limit on each element, if torch's `clip_grad_value_` was called."""
    is_skipped: bool = False
    """Whether a GradScaler left out the update."""
    has_trained: bool = False
    """Whether any update so far has changed a weight on this rank."""
    stalled: tuple[int, ...] = ()
    """The gradients of norm layers that the CPU has summed in 16 bits, over so many rows that the sum can stall."""
    updated: Block | None = None
    """The weights after the update."""
    groups: tuple[Group, ...] = ()
    exchanged: int = 0
    """How many elements this rank gave to collectives, other than broadcasts, inside the update."""
    is_bare: bool = False
    """Whether the job wrote the weights itself, with no torch optimizer."""
    is_probe: bool = False
    scalars: tuple[tuple[float, bool], ...] = ()
    """In a probe with no known clip: each number that the job divided with, or else read, and whether it read it."""
    sites: dict[str, str] = field(default_factory=dict)
    """The file and line of the last `backward`, of the `clip` and of the `step`."""
    wrappers: tuple[str, ...] = ()
    """What reduces the model's gradients, such as DDP."""


@dataclass(frozen=True)
class FinalWeights:
    """The weights that one optimizer left after a step that was not recorded: its last, or one that was replayed."""

    step: int
    weights: Block


@dataclass(frozen=True)
class LoggedNorm:
    """The job read a returned norm as a Python number."""

    step: int
    value: float


@dataclass(frozen=True)
class LateClip:
    """The job clipped by the L2 norm only after its optimizer had consumed the gradients."""

    step: int
    max_norm: float = math.nan
    factor: float = math.nan
    """Of a hand-written clip, only this shows."""


@dataclass(frozen=True)
class Kept:
    """Where the initial values of a piece lie in the rank's binary file."""

    piece: int
    offset: int
    is_wide: bool


@dataclass(frozen=True)
class Line:
    """One line of a rank's file. Any of the fields may be set."""

    process: Process | None = None
    axes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """This rank's index along each axis of the job, and the size of that axis."""
    pieces: Sequence[Piece] = ()
    """Pieces are numbered from 0, in the order in which the file lists them."""
    kept: Sequence[Kept] = ()
    update: Update | None = None
    backward: BackwardPass | None = None
    contributors: Sequence[Contributor] = ()
    final: FinalWeights | None = None
    skipped: int = 0
    """A step, recorded or not, whose update a GradScaler left out."""
    replayed: int = 0
    """A step that was to be recorded, and whose update was replayed from a CUDA graph. Only `final` shows it."""
    short_window: int = 0
    """The step that will end the first epoch with fewer microbatches than the others have."""
    logged: LoggedNorm | None = None
    late_clip: LateClip | None = None
    note: str = ""
    error: str = ""
    """Why the recorder gave up on this rank."""


@dataclass(frozen=True)
class Alignment:
    """What `parity` did to make a reference follow this job."""

    reference: tuple[str, ...]
    """The reference's command."""
    is_followed: bool = False
    """Whether the job is compared with a run of the reference that was made for it."""
    notes: tuple[Note, ...] = ()
    obstacle: Reason | None = None
    """Why the runs could not be made comparable."""
    doubt_of_direction: Reason | None = None
    """Why gradients that point elsewhere than the reference's would not show a fault of the job."""
    doubt_of_scale: Reason | None = None
    """Why one factor on all the gradients would not show a fault of the job."""
    doubted_factor: float | None = None
    """The only factor that is in doubt, or None for any."""
    unsummed: tuple[str, ...] = ()
    """The parameters whose shards on rank 0 got no gradient from the samples of other ranks."""


def to_json(record: Any) -> str:
    """Return a record as one line of strict JSON, without the fields that are empty by default."""
    return json.dumps(_plain(record), allow_nan=False, separators=(",", ":")) + "\n"


def _plain(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    fields = ((member, getattr(value, member.name)) for member in dataclasses.fields(value))
    return {member.name: _plain(item) for member, item in fields if item or not _is_default(member, item)}


def _is_default(member: dataclasses.Field, value: Any) -> bool:
    return member.default_factory is not dataclasses.MISSING or value == member.default


def settings_of(launch: dict[str, Any]) -> Settings:
    """Return the settings in the JSON of a launch that this version wrote."""
    settings = launch["settings"]
    declared = settings.pop("declared", {})
    shards = tuple(DeclaredShard(**table) for table in declared.get("shard", ()))
    renames = tuple(Rename(**table) for table in declared.get("rename", ()))
    settings["policies"] = tuple(settings.get("policies", ()))
    return Settings(**settings, declared=Declarations(declared.get("mesh", {}), shards, renames))
