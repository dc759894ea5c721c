"""Takes the summaries of many holders at one moment, and writes them as a block."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from clipcheck import torch_private
from clipcheck.capture.holders import Holder
from clipcheck.capture.powers import torch_error
from clipcheck.capture.summarising import Summarisers, is_constant
from clipcheck.capture.tensors import term_weight
from clipcheck.core.pieces import Summary
from clipcheck.core.recording_format import Block, row_type
from clipcheck.recording.rank.writing import RankWriter

Snapshot = dict[str, Summary]
"""Summaries by the name of their parameter."""
L2 = (2.0,)


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Return a context that keeps the job's autograd, autocast and torch function modes out of the recorder's work."""
    with torch.no_grad(), torch_private.without_autocast(), torch_private.without_torch_function():
        yield


def of_weights(holders: Iterable[Holder]) -> Snapshot:
    """Summarise the weights."""
    summarisers = Summarisers()
    snapshot: Snapshot = {}
    with reading():
        for holder in holders:
            for piece, values in holder.weights():
                summary = summarisers[values.device].summarise(piece, values, L2, term_weight(holder.tensor))
                snapshot[piece.name] = summary._replace(is_constant=is_constant(values))
    return snapshot


def of_gradients(
    holders: Iterable[Holder],
    loss_scale: Callable[[Holder], float],
    norms: Sequence[float] = L2,
    with_checksums: bool = True,
    measured_norm: float | None = None,
) -> Snapshot:
    """Summarise the gradients without their loss scale. Given `measured_norm`, also measure torch's error in it."""
    summarisers = Summarisers()
    snapshot: Snapshot = {}
    with reading():
        for holder in holders:
            if (gradient := holder.gradient) is None:
                continue
            scale, weight = 1 / loss_scale(holder), term_weight(gradient)
            summaries = [
                summarisers[values.device].summarise(piece, values, norms, scale * weight, with_checksums)
                for piece, values in holder.split(gradient)
            ]
            error = 0.0 if measured_norm is None else _torch_error(gradient, summaries, measured_norm, scale)
            snapshot |= {summary.piece.name: summary._replace(torch_error=error) for summary in summaries}
    return snapshot


def first_nonfinite(holders: Iterable[Holder]) -> list[Holder]:
    """Return the first holder whose gradient has NaN or infinity, if there is one."""
    with reading():
        for holder in holders:
            gradient = None if holder.gradient is None else torch_private.local(holder.gradient)
            if gradient is not None and not torch_private.stored_values(gradient).sum(dtype=torch.float32).isfinite():
                return [holder]
    return []


def _torch_error(gradient: torch.Tensor, summaries: Sequence[Summary], p: float, scale: float) -> float:
    """A 16-bit norm is not measured: the rounding of its result is larger, and is allowed for."""
    if gradient.is_sparse or gradient.dtype.itemsize < 4:
        return 0.0
    norm = sum(summary.powers[p] for summary in summaries) ** (1 / p)
    error = torch_error(torch_private.local(gradient), p, norm / scale)
    return error if error < 0.1 else 0.0  # the tensor holds more than its pieces, such as averaged Partial terms


def write_block(writer: RankWriter, summaries: Sequence[Summary]) -> Block:
    """Write summaries, with the powers that they all have."""
    norms = [p for p in (summaries[0].powers if summaries else L2) if all(p in summary.powers for summary in summaries)]
    is_wide = any(summary.piece.dtype == "fp64" for summary in summaries)
    rows = np.zeros(len(summaries), row_type(len(norms), is_wide))
    terms = []
    with np.errstate(over="ignore"):
        for index, summary in enumerate(summaries):
            number, has_checksum = writer.number(summary.piece), summary.checksum is not None
            checksum, powers = summary.checksum or 0, [summary.powers[p] for p in norms]
            rows[index] = (
                number,
                has_checksum,
                summary.is_constant,
                checksum,
                summary.torch_error,
                powers,
                summary.sketch,
            )
            if summary.values is not None:
                terms.append((index, writer.store([summary.values.astype("<f8")])))
    return Block(writer.store([rows]), len(rows), tuple(norms), is_wide, tuple(terms))
