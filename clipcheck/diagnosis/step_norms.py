"""Infers why a trainer's norm is wrong. Its clip cannot be probed, so the steps that it took are all the evidence."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from clipcheck.core import reference
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import OtherNormType
from clipcheck.core.norms import USUAL
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.shards import Shard
from clipcheck.diagnosis.fields import furthest, ratio
from clipcheck.diagnosis.inferring import SeenCall, infer_counting, infer_formula

Step = tuple[Sequence[Shard], Sequence[float]]
"""The gradients that a clip was given, and the norm that each rank came to."""


def infer_norm(params: Sequence[ParamLayout], steps: Sequence[Step], p: float, tolerance: float) -> list[Cause]:
    """Return the causes of the norms in these steps, or none."""
    trained = [param for param in params if param.live]
    calls = [_seen_call(trained, shards, norms, p) for shards, norms in steps]
    shards, norms = steps[0]
    pieces = {(shard.param, shard.part.box): shard.values for shard in shards}
    of_each = [
        reference.norm(np.concatenate([np.zeros(0), *(v for (name, _), v in pieces.items() if name == param.name)]), p)
        for param in trained
    ]
    right = reference.norm(np.array(of_each), p)
    seen = Cause(CauseKind.UNEXPLAINED, factor=furthest(ratio(norm, right) for norm in norms))
    if causes := infer_counting(seen, trained, calls, p, tolerance):
        return causes
    if len(set(norms)) > 1:
        return []
    everything = np.concatenate([np.zeros(0), *pieces.values()])
    for other in USUAL:
        if other != p and math.isclose(reference.norm(everything, other), norms[0], rel_tol=tolerance):
            evidence = OtherNormType(p, other, norms[0], right)
            return [dataclasses.replace(seen, kind=CauseKind.EXPONENT, evidence=evidence)]
    return infer_formula(seen, of_each, norms[0], p, tolerance)


def _seen_call(params: Sequence[ParamLayout], shards: Sequence[Shard], norms: Sequence[float], p: float) -> SeenCall:
    rows = {param.name: np.zeros(len(norms)) for param in params}
    for shard in shards:
        if shard.param in rows:
            rows[shard.param][list(shard.ranks)] = shard.power(p)
    powers = np.array(list(rows.values()))
    return SeenCall(powers, powers, np.array(norms))
