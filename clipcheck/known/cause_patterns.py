"""What an entry says of a cause, and whether a failure's cause is that one."""

import dataclasses
import math
import re
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from clipcheck.core.causes import CauseKind
from clipcheck.core.results import CauseRecord

Text = Annotated[str, Meta(min_length=1)]
"""A file may leave a key out, but not empty."""

ROUNDING = frozenset({CauseKind.PRECISION, CauseKind.RANK_ROUNDING, CauseKind.NOT_BITWISE})
"""The size of these faults is a matter of chance, up to a limit."""
COUNTING = frozenset(
    {
        CauseKind.OVER_COUNTED,
        CauseKind.UNDER_COUNTED,
        CauseKind.MISCOUNTED,
        CauseKind.LEFT_OUT,
        CauseKind.NEVER_REDUCED,
        CauseKind.REDUCE_OP,
        CauseKind.PARTIAL_NOT_SUMMED,
    }
)
"""Probes find these causes, so their parameters, placement, axes and count do not depend on the gradients."""
_FACTOR_TOLERANCE = 0.05
"""A count or a divisor is measured, in 16 bits at worst."""


@dataclass(frozen=True)
class CausePattern:
    """One item of an entry's `causes`. A field that is empty matches anything."""

    kind: str
    exception: Text = ""
    detail: Text = ""
    form: Text = ""
    placement: Text = ""
    axes: tuple[Text, ...] = ()
    factor: float | None = None
    dtype: Text = ""
    parameters: tuple[Text, ...] = ()
    """The cause may name any of these, and no others."""

    def difference(self, cause: CauseRecord) -> str:
        """Return how the cause differs from this one, or nothing if it matches."""
        if cause.kind != self.kind:
            return f"its cause is `{cause.kind}`, not `{self.kind}`"
        for name in ("exception", "detail", "form", "placement", "dtype"):
            listed = without_line_numbers(getattr(self, name))
            seen = without_line_numbers(getattr(cause, name))
            if listed and seen != listed:
                return f"its {name} is {seen!r}, not {listed!r}"
        if self.axes and set(cause.axes) != set(self.axes):
            return f"its axes are ({', '.join(cause.axes)}), not ({', '.join(self.axes)})"
        if self.factor is not None and not _is_close(cause.factor, self.factor):
            return (
                f"its factor is {'unknown' if cause.factor is None else f'{cause.factor:.4g}'}, not {self.factor:.4g}"
            )
        if self.parameters and (others := [name for name in cause.parameters if name not in self.parameters]):
            return f"it reaches {others[0]} too"
        return ""

    def matches(self, cause: CauseRecord) -> bool:
        """Return whether the cause is this one."""
        return not self.difference(cause)

    def without_parameters(self) -> "CausePattern":
        """Return the pattern for the same fault in any model."""
        return dataclasses.replace(self, parameters=())


def without_line_numbers(text: str) -> str:
    """Return a cause's detail without the lines that it points to, since any edit of the file moves them."""
    return re.sub(r"(?<=\.py):\d+", "", text).strip()


def _is_close(seen: float | None, listed: float) -> bool:
    return seen is not None and math.isclose(seen, listed, rel_tol=_FACTOR_TOLERANCE)
