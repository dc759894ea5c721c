"""Keeps, loads or nudges the weights before the first forward pass."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from clipcheck.capture.chunks import chunks
from clipcheck.capture.holders import Holder
from clipcheck.capture.parameters import Parameters
from clipcheck.core.pieces import Piece
from clipcheck.core.recording_format import NAMES_FILE, Kept, Line
from clipcheck.recording.rank.writing import RankWriter

_CPU = torch.device("cpu")


def _weights(parameters: Parameters) -> list[tuple[Piece, Tensor]]:
    return [weight for holder in parameters for weight in holder.weights()]


def keep(parameters: Parameters, writer: RankWriter) -> None:
    """Write this rank's weights whole. Master weights come last, so that a reader prefers them."""
    kept = []
    for piece, values in _weights(parameters):
        kept.append(Kept(writer.number(piece), writer.store(on_host(values)), values.dtype == torch.float64))
    writer.write(Line(kept=kept))


def on_host(values: Tensor) -> Iterator[np.ndarray]:
    """Yield a weight a chunk at a time, in fp32 unless it is in fp64."""
    dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
    for chunk in chunks(values.shape, _CPU):
        yield values[chunk.key].to(_CPU, dtype).numpy()


def start_from(parameters: Parameters, folder: Path) -> list[str]:
    """Load the whole weights in a folder, and return the names that it lacks in that shape."""
    files = json.loads((folder / NAMES_FILE).read_text(encoding="utf-8"))

    def whole_of(piece: Piece) -> np.ndarray | None:
        file = next((files[name] for name in (piece.name, *piece.aliases) if name in files), None)
        return None if file is None else np.load(folder / file, mmap_mode="r")

    return load(parameters, whole_of)


def load(holders: Iterable[Holder], whole_of: Callable[[Piece], np.ndarray | None]) -> list[str]:
    """Copy each piece out of its whole weight, and return the names of those that have none of their shape."""
    missing = []
    for holder in holders:
        for piece, values in holder.weights():
            whole = whole_of(piece)
            if whole is None or whole.shape != piece.shape:
                missing.append(piece.name)
                continue
            for chunk in chunks(values.shape, _CPU):
                source = np.array(whole.reshape(-1)[piece.selector(chunk.start, chunk.stop)])
                target = values.data[chunk.key]
                loaded = torch.from_numpy(source).view(target.shape).to(target.device, target.dtype)
                target.copy_(torch.where(loaded.isnan(), target, loaded))  # packed weights may look like any NaN
            if holder.stored is not None and holder.tensor.shape == piece.shape:  # ZeRO 3 keeps small ones whole too
                holder.tensor.data.copy_(torch.from_numpy(np.array(whole)))
            holder.note_loaded(values)
    return list(dict.fromkeys(missing))


def nudge(parameters: Parameters, share: float) -> None:
    """Move each weight up or down by a share of itself. Its own bits decide which, so copies stay equal."""
    seen = set()
    for _, values in _weights(parameters):
        if values.data_ptr() in seen:
            continue
        seen.add(values.data_ptr())
        for chunk in chunks(values.shape, _CPU):
            target = values.data[chunk.key]
            signs = (target.to(torch.bfloat16).contiguous().view(torch.int16) & 1) * 2 - 1
            wide = target.to(torch.promote_types(target.dtype, torch.float32))
            target.copy_(wide + wide * signs * share)
