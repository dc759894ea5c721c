"""Makes up gradients for a second call, where the job's own would let a wrong clip pass."""

import math
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipcheck.auditing.measuring import Measures, measure
from clipcheck.auditing.prober import AuditedJob
from clipcheck.capture.chunks import Elements
from clipcheck.core.disagreements import Difference, Disagreement
from clipcheck.core.expected import Expected
from clipcheck.core.floats import FORMATS
from clipcheck.torch_private import local

_LARGEST_THRESHOLD = 1000.0
"""Gradients whose norm is a few times this still fit every dtype."""


def tries_scaling(expected: Expected) -> bool:
    """Return whether a clip that leaves the gradients alone would fail this call, with room to spare."""
    return 0 < expected.norm < math.inf and expected.coefficient * (1 + 2 * expected.bounds.element(expected.dtype)) < 1


def threshold(max_norm: Any) -> Any:
    """Return the max_norm of the second call. It is the job's own where that can be, since a clip may have it fixed."""
    return max_norm if float(max_norm) <= _LARGEST_THRESHOLD else 1.0


def unlike_weights(job: AuditedJob, measures: Measures) -> list[Disagreement]:
    """Return the plain tensors that only seem to be copies, because their gradients are zero or not finite.

    Their weights tell. This is a collective.
    """
    doubtful = [
        param
        for param in job.params
        if param.placement.plain and param.name in measures.copied and not 0 < measures.norms[param.name] < math.inf
    ]
    local_checksums = {}
    for name in {param.name for param in doubtful} & job.model.params.keys():
        weight = job.model.params[name].within(local(job.model.params[name].parameter).detach())
        workspace = job.model.workspace(weight.device)
        local_checksums[name] = measure(Elements(weight, weight.device), math.inf, workspace).checksum
    checksums = job.channel.gather(local_checksums, dict[str, int])
    differing: dict[str, Disagreement] = {}
    for param in doubtful:
        for first, *others in param.copies():
            if unlike := [rank for rank in others if checksums[rank][param.name] != checksums[first][param.name]]:
                differing.setdefault(param.name, Disagreement(param, (first, unlike[0]), Difference.VALUES))
    return list(differing.values())


def make_stand_ins(job: AuditedJob, max_norm: float) -> dict[str, Tensor]:
    """Return this rank's part of each, on the host. Every parameter has about the same share of the norm."""
    count = sum(bool(param.sizes.any()) for param in job.params)
    rank, stand_ins = job.channel.rank, {}
    for param in job.params:
        if rank not in param.live:
            continue
        part, local_param = param.parts[rank], job.model.params[param.name]
        size = sum(param.parts[ranks[0]].size for ranks in param.copies())
        spread = 4 * max(max_norm, 1.0) / max(count * size, 1) ** (1 / float(job.norm_type))
        # Copies get the same values, and shards and Partial terms get others, of another size.
        random = np.random.default_rng([zlib.crc32(param.name.encode()), *part.replica, part.team.index(rank)])
        values = random.standard_normal(sum(part.shape) + 1)
        values += np.sign(values)
        values *= spread * random.uniform(0.5, 1.0) * job.scaling.at_start(local_param.parameter)
        # Each row is the one before, moved along by one element, so that a matrix needs next to no memory.
        row = torch.from_numpy(values).to(getattr(torch, FORMATS[local_param.dtype].torch_name))
        stand_ins[param.name] = row.as_strided(part.shape, (1,) * len(part.shape))
    return stand_ins
