"""Decides which causes are the same fault, by where on the mesh they lie.

One placement looks different on each mesh, and one mistake harms many placements. So a cause's site keeps only what
code can tell apart: the axis at fault, and how the gradient lies along it.

A fault along two axes counts under each. It is not split by placement if one case shows it on every parameter or on two
kinds of shard, or if it has no axis and follows one parameter through several placements. A fault on plain tensors is
not split by axis, except for `pp`.
"""

import enum
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from clipcheck.core.causes import CauseKind
from clipcheck.core.results import CauseRecord

_BY_PLACEMENT = {
    CauseKind.OVER_COUNTED,
    CauseKind.MISCOUNTED,
    CauseKind.LEFT_OUT,
    CauseKind.NEVER_REDUCED,
    CauseKind.REDUCE_OP,
    CauseKind.UNEVEN,
}
_BY_AXIS = {*_BY_PLACEMENT, CauseKind.NEVER_SUMMED}
_BY_DIVISOR = {CauseKind.UNDER_COUNTED, CauseKind.GRADIENT_FACTOR}
"""These name the first axis whose size fits a factor, which on a mesh of equal sizes may be the wrong one."""
_SAME_AXIS = {"fsdp_cp": "fsdp", "efsdp": "fsdp", "eddp": "ddp"}
_DTENSOR = re.compile(r"\((.*)\) on \((.*)\)")


class Form(enum.Enum):
    """How a gradient lies on its mesh."""

    ANY = enum.auto()
    SPLIT_HERE = enum.auto()
    """It is sharded along the axis at fault."""
    SHARDED = enum.auto()
    REPLICATED = enum.auto()
    PARTIAL = enum.auto()
    PLAIN = enum.auto()
    PLAIN_SHARD = enum.auto()


class FaultSite(NamedTuple):
    """Where a fault lies. A field is empty if the fault does not depend on it."""

    kind: str
    axis: str = ""
    form: Form = Form.ANY
    shard: str = ""
    """For a gradient that is sharded along the axis, the kind of shard."""
    fits_an_axis: bool = False
    """For a wrong factor, whether it is the size of some axes."""

    @property
    def anywhere(self) -> "FaultSite":
        """Return the site of the same fault on every placement."""
        return self._replace(form=Form.ANY, shard="")


def _form(placement: str, axis: str) -> tuple[Form, str]:
    dtensor = _DTENSOR.fullmatch(placement)
    if dtensor is None:
        return {"": Form.ANY, "plain": Form.PLAIN}.get(placement, Form.PLAIN_SHARD), ""
    places = dict(zip(dtensor[2].split(", "), dtensor[1].split(", "), strict=False))
    if "Shard" in places.get(axis, ""):
        return Form.SPLIT_HERE, places[axis]
    if any(place.startswith("Partial") for place in places.values()):
        return Form.PARTIAL, ""
    return Form.SHARDED if "Shard" in dtensor[1] else Form.REPLICATED, ""


def _sites(cause: CauseRecord) -> list[FaultSite]:
    """A fault along two axes is a fault along each. For most kinds, the site is only where a fault happened to show."""
    if cause.kind in _BY_DIVISOR:
        return [FaultSite(cause.kind, fits_an_axis=bool(cause.axes), axis="ep" if tuple(cause.axes) == ("ep",) else "")]
    if cause.kind not in _BY_AXIS:
        return [FaultSite(cause.kind)]
    sites = []
    for axis in cause.axes or [""]:
        form, shard = _form(cause.placement if cause.kind in _BY_PLACEMENT else "", axis)
        # A plain tensor names no axis, so within a stage, code treats it alike along all of them.
        is_incidental = form in (Form.PLAIN, Form.PLAIN_SHARD) and axis != "pp"
        sites.append(FaultSite(cause.kind, "" if is_incidental else _SAME_AXIS.get(axis, axis), form, shard))
    return sites


class FaultSites:
    """Locates the causes of one implementation, given those of each of its failures.

    A fault does not depend on the placement if one case shows it on every parameter or on two kinds of shard, or if
    it has no axis and follows one parameter through several placements.
    """

    def __init__(self, failures: Iterable[Sequence[CauseRecord]]) -> None:
        self._anywhere: set[FaultSite] = set()
        for_parameter: dict[tuple[str, str], FaultSite] = {}
        for causes in failures:
            for_axis: dict[FaultSite, FaultSite] = {}
            for cause in causes:
                for site in _sites(cause):
                    earlier = []
                    if site.form is Form.SPLIT_HERE:
                        earlier = [for_axis.setdefault(site.anywhere, site)]
                    elif not cause.axes:
                        earlier = [for_parameter.setdefault((cause.kind, name), site) for name in cause.parameters]
                    if site.form is Form.ANY or any(other != site for other in earlier):
                        self._anywhere.add(site.anywhere)

    def of(self, cause: CauseRecord) -> set[FaultSite]:
        """Return the sites of a cause. Causes that share one are the same fault."""
        return {site.anywhere if site.anywhere in self._anywhere else site for site in _sites(cause)}
