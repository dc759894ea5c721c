"""The records in a results file. docs/results.md describes the format."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

SCHEMA = 1
STATUSES = ("pass", "fail", "error", "hang", "crash", "unsupported", "skip")
BAD = frozenset({"fail", "error", "hang", "crash"})
JUDGED = BAD | {"pass"}


@dataclass(frozen=True, eq=False)
class Run:
    """The first line of a file: where and how its cases ran."""

    versions: Mapping[str, str] = field(default_factory=dict)
    device: str = ""
    backend: str = ""
    nodes: int = 1
    seed: int = 0
    command: str = ""
    started: str = ""
    profile: str = ""
    bitwise: bool = False
    impls: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For each implementation: its kind, eps, package, version and shim."""
    rerun: Sequence[str] = ("clipcheck", "run")
    """The words that start the command for one case. Empty for an audit, which only its own job can repeat."""

    def rerun_command(self, impl: str, case_id: str) -> str:
        return shlex.join([*self.rerun, "--impl", impl, "--case", case_id]) if self.rerun else self.command


@dataclass(frozen=True)
class Result:
    """One implementation on one case."""

    id: str
    impl: str
    suite: str
    layout: str
    norm: str
    dtype: str
    status: str
    failed: Sequence[str] = ()
    known: bool = False
    diagnosis: str | None = None
    seconds: float = 0.0
    cause: str = ""
    """The kind of cause that the diagnosis names."""
    cause_detail: str = ""
    """Tells apart findings of one kind, such as two different exceptions."""
    reason: str = ""
    """Why the case is unsupported, skipped or known."""
    trouble: str = ""
    """For an error, hang or crash: what became of the ranks, in a sentence."""
    features: Sequence[str] = ()
    mesh: Sequence[Sequence[Any]] = ()
    """The name and size of each axis. Ranks are numbered along it, the last axis fastest."""
    checks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    expected: Mapping[str, float | None] = field(default_factory=dict)
    norms: Sequence[float | None] = ()
    logged: Sequence[float | None] = ()
    coefficients: Sequence[float | None] = ()
    collectives: int | None = None
    params: Sequence[Mapping[str, Any]] = ()
    """The parameters with the largest errors."""
    ranks: Sequence[Mapping[str, Any]] = ()
    """Each rank's state, stack and output, where there is anything to tell."""
    first_step: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """In training: the first step's norm, logged norm, coefficient and gradients beside one device's."""
    steps: Sequence[Mapping[str, float | None]] = ()

    @property
    def variant(self) -> str:
        return self.id.rpartition("/")[2]

    @property
    def problems(self) -> Sequence[str]:
        """The failed checks or, where nothing could be checked, the status."""
        return self.failed or ((self.status,) if self.status in BAD else ())

    @property
    def outcome(self) -> str:
        """The status, except that an expected failure is "known"."""
        return "known" if self.known and self.status in BAD else self.status


@dataclass(frozen=True)
class End:
    """The last line of a finished run."""

    seconds: float = 0.0
    harness_errors: int = 0
    now_passing: Sequence[Mapping[str, Any]] = ()
    """Known failures whose cases all passed: the implementation, the pattern, the reason and a count."""


KINDS: dict[str, type] = {"run": Run, "result": Result, "end": End}
_ALWAYS_WRITTEN = {"failed", "known", "diagnosis", "seconds"}


def to_object(record: Run | Result | End) -> dict[str, Any]:
    """A record as a JSON object. A result leaves out the details that it does not have."""
    kind = next(name for name, type_ in KINDS.items() if isinstance(record, type_))
    values = {f.name: getattr(record, f.name) for f in dataclasses.fields(record)}
    if kind == "result":
        values = {k: v for k, v in values.items() if k in _ALWAYS_WRITTEN or v or v == 0}
    return {"kind": kind, **({"schema": SCHEMA} if kind == "run" else {}), **values}
