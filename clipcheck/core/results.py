"""The records in a results file. docs/formats.md describes the format, and its JSON Schema is generated from them."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated, Final, Literal, get_args

from msgspec import Meta, Struct

SCHEMA: Final = 1

Status = Literal["pass", "fail", "error", "hang", "crash", "unsupported", "skip"]
STATUSES: tuple[Status, ...] = get_args(Status)
BAD = frozenset({"fail", "error", "hang", "crash"})
"""The statuses that count against an implementation."""
JUDGED = BAD | {"pass"}
"""The statuses of a case that was run to a verdict."""

RECORDED = "recorded"
"""The suite of users' own jobs."""
GENERATED = "generated"
"""The suite of the cases that `clipcheck fuzz` makes."""

ON_SHARED_GPUS, ON_SIMULATED_GPUS = "shared GPUs", "simulated GPUs"

ALWAYS_PRESENT = ("failed", "known", "diagnosis", "seconds")
"""A result is written with these fields even where they have their defaults."""

NON_FINITE = "^(nan|inf|-inf)$"
Number = Annotated[float, Meta(extra_json_schema={"pattern": NON_FINITE})]
"""A float that may be non-finite, and is then written as a string that matches NON_FINITE."""

# The schema lists the values that this version writes. The reader takes any text, since later versions may add some.
_Suite = Annotated[
    str, Meta(extra_json_schema={"enum": ["planted", "trained", "parity", "audit", RECORDED, GENERATED]})
]
_Grade = Annotated[str, Meta(extra_json_schema={"enum": ["bitwise", "within bound", "outside", ""]})]
_State = Annotated[str, Meta(extra_json_schema={"enum": ["returned", "raised", "died", "waiting", "running"]})]


class CheckRecord(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    """The outcome of one check."""

    grade: _Grade = ""
    error: Number | None = None
    """The relative error at the worst place."""
    bound: Number | None = None
    ulps: Number | None = None
    message: str = ""
    ranks: Sequence[int] = ()
    """The ranks at fault."""
    values: Sequence[Number | None] = ()
    """For the first step of training, each rank's value."""
    due: Number | None = None
    """For the first step of training, the expected value."""


class ExpectedRecord(Struct, frozen=True, kw_only=True, gc=False):
    """What one device gives for the call whose values are shown."""

    norm: Number | None = None
    coefficient: Number | None = None
    max_norm: Number | None = None


class ParamRecord(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    """How far one parameter's gradient is from the expected one."""

    name: str = ""
    placement: str = ""
    error: Number | None = None
    ranks: Sequence[int] = ()
    """The ranks at fault."""
    factor: Number | None = None
    """The factor that the first rank at fault applied."""
    norm: Number | None = None
    """In an audit or a recorded job, the true norm of its gradient before the clip."""
    reference_error: Number | None = None
    """With a reference, how far its gradient is from the reference's, as a share of that."""
    reference_factor: Number | None = None
    """In an audit, the multiple of the reference's gradient that is nearest. In a job, the ratio of their norms."""
    reference_bound: Number | None = None
    """In a recorded job, the bound on `reference_error`."""
    reference_grade: str = ""
    """In a recorded job, a grade, or "norm only" if the norms agree and the positions are unknown."""
    copies_differ: bool = False
    """In a recorded job, whether ranks hold different gradients for the same elements before the clip."""
    copies_error: Number | None = None
    """How far those are apart, as a share of their norm."""
    holds: str = ""
    """In a case with such a value, "NaN" or "inf" if its gradient has it."""


class GradientRecord(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    """One parameter's whole gradient, beside that of one device or of the reference job."""

    name: str = ""
    grade: _Grade = ""
    """It is empty if only their norms could be compared."""
    digest: str = ""
    """Of its bits, whatever the layout. It is empty if they are not known, or differ between copies."""
    factor: Number = 1.0
    """The multiple of the reference's gradient that is nearest to it."""
    rest: Number = 0.0
    """The 2-norm of what that multiple leaves, as a share of the reference's."""
    bound: Number = 0.0
    """On their distance, as such a share."""
    copies_differ: bool = False
    copies_error: Number | None = None
    """How far copies that differ are apart, as a share of their norm."""


class WeightsRecord(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    """How much each backward pass of one step counts in the gradients of some parameters."""

    step: int = 0
    parameters: Sequence[str] = ()
    """The first few."""
    count: int = 0
    """How many they are."""
    microbatches: Sequence[str] = ()
    """The label of each row, such as "3" or "33 to 40"."""
    weights: Sequence[Sequence[float | None]] = ()
    """By microbatch and rank, as a multiple of the usual weight. It is null where a rank gave them nothing."""
    uneven: Sequence[tuple[int, int]] = ()
    """The row and the rank of each weight that is further from 1 than rounding explains."""


class CallRecord(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    """The values of one among several calls or steps."""

    number: int = 0
    """Counted from 1."""
    expected: ExpectedRecord | None = None
    norms: Sequence[Number | None] = ()
    logged: Sequence[Number | None] = ()
    coefficients: Sequence[Number | None] = ()
    failed: Mapping[str, Sequence[int]] = {}
    """The checks that fail in this very call, each with the ranks at fault."""


class StepRecord(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    """One step of training, beside the same step on one device or in the reference job."""

    norm: Number | None = None
    loss: Number | None = None
    due_norm: Number | None = None
    due_loss: Number | None = None
    logged: Number | None = None
    """`norm` is the first rank's. This is the logged norm that is furthest from that, of any rank."""
    number: int = 0
    """In a recorded job, whose steps need not follow one another."""


class RankRecord(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    """What became of one rank, and what it printed."""

    rank: int
    state: _State = ""
    detail: str = ""
    stack: str = ""
    output: str = ""


class CauseRecord(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True):
    """One cause of a failure, as a sentence and as data."""

    kind: str
    sentence: str = ""
    fix: str = ""
    """What to change."""
    site: str = ""
    """For a recorded job, a sentence with the file and line of the call in question."""
    detail: str = ""
    """Tells apart findings of one kind, such as two different exceptions."""
    form: str = ""
    """Tells apart faults of one kind on one case. One fault can have different forms on different cases."""
    parameters: Sequence[str] = ()
    placement: str = ""
    axes: Sequence[str] = ()
    factor: Number | None = None
    dtype: str = ""
    exception: str = ""
    ranks: Sequence[int] = ()
    simpler_case: str = ""
    """The id of a trained case that has only some of this one's features, and fails too."""
    simpler_features: Sequence[str] = ()


class AdviceRecord(Struct, frozen=True, kw_only=True, gc=False):
    """Something that is worth changing, though it fails no check."""

    kind: str
    title: str = ""
    sentence: str = ""


class ImplRecord(Struct, frozen=True, kw_only=True, gc=False):
    """What an implementation declares about itself."""

    kind: str = ""
    eps: Number = 1e-6
    package: str | None = None
    version: str | None = None
    shim: str | None = None
    target: str = ""
    file: str = ""
    """The file that it was loaded from."""
    keywords: Sequence[str] = ()
    policies: Mapping[str, str] = {}
    """The policies that a trainer declares, each as it is written in Python."""


class NowPassing(Struct, frozen=True, kw_only=True):
    """A pattern of a known failure whose cases all passed."""

    impl: str = ""
    cases: str = ""
    reason: str = ""
    count: int = 0


class LooseEntry(Struct, frozen=True, kw_only=True):
    """The entries of a file that name no cause, and so do not cover the failures that they list."""

    impl: str = ""
    file: str = ""
    count: int = 0
    replacement: str = ""
    """Tight entries for those failures, in TOML. An earlier release let the loose ones cover them, and gave none."""


class SearchRecord(Struct, frozen=True, kw_only=True, gc=False):
    """What `clipcheck fuzz` did for one implementation, beyond the results that it lists."""

    impl: str = ""
    examples: int = 0
    """How many cases it drew."""
    repeats: int = 0
    """How many of them failed as a listed case does, and are not listed themselves."""


class Run(Struct, frozen=True, kw_only=True, tag_field="kind", tag="run"):
    """The first line of a file, which says where and how its cases ran."""

    schema: Literal[1] = SCHEMA
    versions: Mapping[str, str] = {}
    device: str = ""
    backend: str = ""
    nodes: int = 1
    seed: int = 0
    command: str = ""
    started: str = ""
    profile: str = ""
    bitwise: bool = False
    impls: Mapping[str, ImplRecord] = {}
    rerun: Sequence[str] = ("clipcheck", "run")
    """The words that start the command for one case. Empty for an audit or a recording: `command` repeats those."""

    def declared(self, impl: str) -> ImplRecord:
        """Return what the implementation declares, or the defaults if the run does not list it."""
        return self.impls.get(impl, ImplRecord())

    def rerun_command(self, impl: str, case_id: str) -> str:
        """Return the shell command that runs one case again."""
        if not self.rerun:
            return self.command
        return shlex.join([*self.rerun, "--impl", impl, "--case", case_id])


class Result(Struct, frozen=True, kw_only=True, gc=False, omit_defaults=True, tag_field="kind", tag="result"):
    """What one implementation did on one case."""

    id: str
    impl: str
    suite: _Suite
    layout: str
    norm: str
    dtype: str
    status: Status
    failed: Sequence[str] = ()
    known: bool = False
    diagnosis: str | None = None
    """The sentences of all the causes."""
    seconds: float = 0.0
    cause: str = ""
    """The kind of the first cause."""
    cause_detail: str = ""
    """The detail of the first cause."""
    causes: Sequence[CauseRecord] = ()
    """Every cause that was found."""
    only_first_cause: bool = False
    """Whether it comes from the first release, which kept only the first cause."""
    diagnosis_error: str = ""
    """The traceback of an exception in the diagnosis. The verdict stands."""
    reason: str = ""
    """Why the case is unsupported, skipped or known."""
    unlock: str = ""
    """For a case that is unsupported or skipped, what would get it judged."""
    unlike_known: str = ""
    """For a failure of a case that is listed as known, how it differs from the listed one."""
    advice: Sequence[AdviceRecord] = ()
    needs_gpus: int = 0
    """For a case that was skipped for want of GPUs, how many it needs."""
    ran_on: str = ""
    """For a case with more ranks than there are GPUs, ON_SHARED_GPUS or ON_SIMULATED_GPUS."""
    trouble: str = ""
    """What became of the ranks in an error, hang or crash, or in the timeout for which the case was left out."""
    features: Sequence[str] = ()
    mesh: Sequence[tuple[str, Annotated[int, Meta(ge=1)]]] = ()
    """The name and size of each axis. Ranks are numbered along it, the last axis fastest."""
    mesh_ranks: Sequence[int] = ()
    """The rank at each position of the mesh, if they are not numbered so."""
    checks: Mapping[str, CheckRecord] = {}
    expected: ExpectedRecord | None = None
    norms: Sequence[Number | None] = ()
    logged: Sequence[Number | None] = ()
    coefficients: Sequence[Number | None] = ()
    calls: Sequence[CallRecord] = ()
    """Where there are several calls or steps: each that is the first to fail some check, or else the one above."""
    collectives: int | None = None
    params: Sequence[ParamRecord] = ()
    """The parameters with the largest errors. An audit lists them all, the worst first, and a job all in order."""
    ranks: Sequence[RankRecord] = ()
    """Each rank's state, stack and output, where there is anything to tell."""
    first_step: Mapping[str, CheckRecord] = {}
    """In training, the first step's norm, logged norm, coefficient and gradients beside one device's."""
    before: Sequence[GradientRecord] = ()
    after: Sequence[GradientRecord] = ()
    """In a parity case, the first step of training or a compared job, every gradient before and after the clip."""
    coefficient: Number | None = None
    """In the first two, the median of the factors on all the elements, in the gradients' dtype."""
    steps: Sequence[StepRecord] = ()
    reference: str = ""
    """For a recorded job, the name of the one that it was compared with."""
    step: int = 0
    """For a recorded job, the step that `first_step` and `params` show: the first that fails, or else the first."""
    contributions: Sequence[WeightsRecord] = ()
    """For a recorded job, the weight of each microbatch and rank. Parameters that share the weights share a record."""
    notes: Sequence[str] = ()
    """For a recorded job, what was judged, by which bound, and what was not. For a shrunk case, what is left of it."""
    not_judged: Sequence[str] = ()
    """For a recorded job that fails, what was not judged beside that, and so could hide a further fault."""

    @property
    def variant(self) -> str:
        """Return the last part of the case id."""
        return self.id.rpartition("/")[2]

    @property
    def problems(self) -> Sequence[str]:
        """Return the failed checks or, where nothing could be checked, the status."""
        if self.failed:
            return self.failed
        return (self.status,) if self.status in BAD else ()

    @property
    def outcome(self) -> str:
        """Return the status, except that an expected failure is "known"."""
        return "known" if self.known and self.status in BAD else self.status

    @property
    def is_left_out(self) -> bool:
        """Return whether the case was not run, because others had timed out again and again."""
        return self.status == "skip" and bool(self.trouble)

    @property
    def is_missed(self) -> bool:
        """Return whether the case was asked for and skipped. A search is free to pass over those that it draws."""
        return self.status == "skip" and (self.suite != GENERATED or self.needs_gpus > 0)

    @property
    def is_unjudged_job(self) -> bool:
        """Return whether it is a recorded job that has no new failure, and could not be judged in full."""
        return self.suite == RECORDED and (self.status not in JUDGED or (self.known and bool(self.not_judged)))

    def check(self, name: str) -> CheckRecord:
        """Return the named check, or an empty record if the result does not have it."""
        return self.checks.get(name, CheckRecord())

    def as_call(self, number: int, failed: Sequence[str]) -> CallRecord:
        """Return the result's own values as those of a call in which these checks failed."""
        return CallRecord(
            number=number,
            expected=self.expected,
            norms=self.norms,
            logged=self.logged,
            coefficients=self.coefficients,
            failed={name: self.check(name).ranks for name in failed},
        )


class End(Struct, frozen=True, kw_only=True, tag_field="kind", tag="end"):
    """The last line of a finished run."""

    seconds: float = 0.0
    harness_errors: int = 0
    now_passing: Sequence[NowPassing] = ()
    loose_known: Sequence[LooseEntry] = ()
    searches: Sequence[SearchRecord] = ()


Line = Run | Result | End
"""What one line of a results file holds."""
