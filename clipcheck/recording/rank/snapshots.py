"""Takes the summaries of many holders at one moment, and writes them as a block."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch

from clipcheck import torch_private
from clipcheck.capture.holders import Held, Holder
from clipcheck.capture.summarising import Summariser, is_constant
from clipcheck.core.pieces import Summary
from clipcheck.recording.rank.writing import Writer
from clipcheck.recording.records import Block, row_type

Snapshot = dict[str, Summary]
"""Summaries by the name of their parameter."""
L2 = (2.0,)


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Return a context that keeps the job's autograd, autocast and torch function modes out of the recorder's work."""
    with torch.no_grad(), torch_private.without_autocast(), torch_private.without_torch_function():
        yield


class _Summarisers(dict[torch.device, Summariser]):
    def __missing__(self, device: torch.device) -> Summariser:
        return self.setdefault(device, Summariser(device))

    def summarise(self, held: Held, norms: Sequence[float] = L2, scale: float = 1.0, exact: bool = True) -> Summary:
        return self[held.values.device].summarise(held.piece, held.values, norms, scale * held.weight, exact)


def of_weights(holders: Iterable[Holder]) -> Snapshot:
    """Summarise the weights."""
    summarisers = _Summarisers()
    with reading():
        return {
            held.piece.name: summarisers.summarise(held)._replace(is_constant=is_constant(held.values))
            for holder in holders
            for held in holder.weights()
        }


def has_changed(holders: Iterable[Holder], earlier: Snapshot) -> bool:
    """Return whether any weight differs from an earlier snapshot. The smallest are tried first."""
    summarisers = _Summarisers()
    with reading():
        weights = [held for holder in holders for held in holder.weights() if held.piece.name in earlier]
        return any(
            summarisers.summarise(held).checksum != earlier[held.piece.name].checksum
            for held in sorted(weights, key=lambda held: held.piece.size)
        )


def of_gradients(
    holders: Iterable[Holder],
    loss_scale: Callable[[Holder], float],
    norms: Sequence[float] = L2,
    with_checksums: bool = True,
    measured_norm: float | None = None,
) -> Snapshot:
    """Summarise the gradients without their loss scale. Given `measured_norm`, also measure torch's error in it."""
    summarisers = _Summarisers()
    snapshot: Snapshot = {}
    with reading():
        for holder in holders:
            if (gradient := holder.gradient) is None:
                continue
            scale = 1 / loss_scale(holder)
            own = [summarisers.summarise(held, norms, scale, with_checksums) for held in holder.split(gradient)]
            error = 0.0
            if measured_norm is not None and not math.isinf(measured_norm) and not gradient.is_sparse:
                power = sum(each.powers[measured_norm] for each in own)
                error = _torch_error(gradient, measured_norm, power ** (1 / measured_norm) / scale)
            snapshot |= {each.piece.name: each._replace(torch_error=error) for each in own}
    return snapshot


def _torch_error(gradient: torch.Tensor, p: float, norm: float) -> float:
    """A 16-bit norm is not measured: the rounding of its result is larger, and is allowed for."""
    values = torch_private.local(gradient)
    if values.dtype.itemsize < 4 or not 0 < norm < math.inf:
        return 0.0
    error = abs(float(torch.linalg.vector_norm(values, p)) / norm - 1)
    return error if error < 0.1 else 0.0  # the tensor holds more than its pieces, such as averaged Partial terms


def write_block(writer: Writer, summaries: Sequence[Summary]) -> Block:
    """Write summaries, with the powers that they all have."""
    norms = [p for p in (summaries[0].powers if summaries else L2) if all(p in each.powers for each in summaries)]
    is_wide = any(each.piece.dtype == "fp64" for each in summaries)
    rows = np.zeros(len(summaries), row_type(len(norms), is_wide))
    terms = []
    with np.errstate(over="ignore"):
        for index, each in enumerate(summaries):
            number, has_checksum = writer.number(each.piece), each.checksum is not None
            checksum, powers = each.checksum or 0, [each.powers[p] for p in norms]
            rows[index] = number, has_checksum, each.is_constant, checksum, each.torch_error, powers, each.sketch
            if each.values is not None:
                terms.append((index, writer.store([each.values.astype("<f8")])))
    return Block(writer.store([rows]), len(rows), tuple(norms), is_wide, tuple(terms))
