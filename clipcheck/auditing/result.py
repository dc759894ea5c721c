"""What an audit returns."""

import math
import os
import textwrap
from pathlib import Path

import msgspec

from clipcheck.auditing.saving import save_audit
from clipcheck.core.axes import OTHER_RANKS
from clipcheck.core.errors import InputError
from clipcheck.core.results import ParamRecord, Result, Run
from clipcheck.judge.norms import same
from clipcheck.reports.failures import check_lines, detail_blocks, fixes_of
from clipcheck.reports.summary_text import plural
from clipcheck.reports.tally import norm_title
from clipcheck.reports.writing import FILE_NAME


class AuditResult:
    """The outcome of an audit, which is the same on every rank. `print` shows all of it."""

    def __init__(self, run: Run, result: Result, norm: float | None, rank: int) -> None:
        self._run, self._result, self._norm, self._rank = run, result, norm, rank

    @property
    def ok(self) -> bool:
        """Return True only if all that was asked for was judged, and every check held."""
        return self._result.status == "pass"

    @property
    def status(self) -> str:
        """Return "pass", "fail", "error" (the clip raised) or "skip" (it could not be judged)."""
        return self._result.status

    @property
    def failed(self) -> tuple[str, ...]:
        """Return the names of the checks that failed."""
        return tuple(self._result.failed)

    @property
    def diagnosis(self) -> str | None:
        """Return the cause of a failure, or why nothing could be judged."""
        return self._result.diagnosis or self._result.reason or None

    @property
    def norm(self) -> float | None:
        """Return the true norm of the job's gradients, computed in float64 and without the loss scale."""
        return self._norm

    @property
    def params(self) -> dict[str, ParamRecord]:
        """Return the figures of every parameter of the whole model, by name. Those at fault come first."""
        return {param.name: param for param in self._result.params}

    @property
    def notes(self) -> tuple[str, ...]:
        """Return sentences on how far the verdict reaches, such as that it rests on stand-in gradients."""
        return tuple(note.sentence for note in self._result.advice)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<AuditResult {' '.join([self.status, *self.failed])}>"

    def __str__(self) -> str:
        result = self._result
        verdict = "NOT JUDGED" if result.status == "skip" else result.status.upper()
        lines = check_lines(result)
        if self.diagnosis:
            label = "why" if result.status == "skip" else "cause"
            lines.append(f"{label}: {self.diagnosis}")
        lines += detail_blocks(result)
        if held := [name for name in result.checks if name not in result.failed]:
            lines.append(f"held: {', '.join(held)}")
        if result.expected and result.expected.norm is not None:
            line = f"true norm {result.expected.norm:.9g}, coefficient {result.expected.coefficient:.9g}"
            if not same(result.expected.norm, self._norm):
                line = f"on the stand-ins: {line}"
            if bound := result.check("norm").bound:
                line += f"; the norm may be off by {bound:.2g} of itself"
            lines.append(line)
        elif self._norm is not None:
            lines.append(f"true norm {self._norm:.9g}")
        lines += [f"note: {note}" for note in self.notes]
        lines += [f"fix: {fix}" for fix in fixes_of(result)]
        ranks = plural(math.prod(size for _, size in result.mesh), "rank")
        where = ranks if [axis for axis, _ in result.mesh] == [OTHER_RANKS] else result.layout
        title = f"clipcheck audit {verdict}: {result.impl}, {norm_title(result.norm)} norm, on {where}"
        return "\n".join([title, *(textwrap.indent(line, "  ") for line in lines)])

    def save(self, path: str | os.PathLike[str], label: str = "job") -> None:
        """Add this to a results file for `clipcheck report`. Only rank 0 writes.

        `path` is a `.jsonl` file or a folder. `label` ends the case id, and tells audits apart. An earlier audit of
        the same clip with the same id is replaced.
        """
        if self._rank != 0:
            return
        file = Path(path).expanduser()
        if file.suffix != ".jsonl" and not file.is_file():
            file /= FILE_NAME
        result = msgspec.structs.replace(self._result, id=f"{self._result.id}/{str(label).replace('/', '-')}")
        try:
            save_audit(file, self._run, result)
        except OSError as error:
            raise InputError(f"cannot write {file}: {error.strerror}. Choose another path.") from error
