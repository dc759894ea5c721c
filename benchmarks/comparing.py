"""Measures `clipcheck compare` on a made-up recording of 1,000 parameters on many ranks, where torch cannot load.

python -m benchmarks.comparing [--ranks N] [--against COMMIT]

The recording of 2,048 ranks takes 20 GB of disk.
"""

import argparse
import dataclasses
import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import launching
from clipcheck.core import recording_format as records
from clipcheck.core.endings import Ending
from clipcheck.core.pieces import SIDE, Piece
from clipcheck.core.recording_format import Block, ClipCall, Line, Passes, Process, Update, to_json

PARAMS, TP, STEPS = 1000, 8, 3
_MOST_SHARDS = 2048
_WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from clipcheck.cli import main; sys.exit(main())"


def _rows(step: int, kind: int, shares: np.ndarray, factor: float) -> np.ndarray:
    """Return one rank's rows. Every tenth parameter is split only over fsdp, and `shares` says how finely each is."""
    generator = np.random.default_rng([step, kind])
    rows = np.zeros(PARAMS, records.row_type(1, False))
    rows["piece"], rows["has_checksum"] = np.arange(PARAMS), True
    rows["sketch"] = factor * generator.normal(size=(PARAMS, SIDE * SIDE)) / shares[:, None]
    rows["powers"][:, 0] = factor**2 * generator.uniform(0.5, 1.5, PARAMS) / shares
    rows["checksum"] = generator.integers(2**40, size=PARAMS) * (_MOST_SHARDS // shares) * (1 + (factor != 1))
    return rows


def write(folder: Path, fsdp: int, tp: int, counts_copies: bool = False) -> Path:
    """Write a recording of made-up summaries, which add up to the same wholes on every mesh."""
    launch = folder / "launch-made-up"
    launch.mkdir(parents=True)
    (launch / records.LAUNCH_FILE).write_text(to_json(records.Launch(1, "", (), "", "", "", records.Settings(STEPS))))
    (launch / records.ENDING_FILE).write_text(to_json(Ending("stopped")))
    is_split = np.arange(PARAMS) % 10 > 0
    shares, lines = np.where(is_split, fsdp * tp, fsdp), []
    blocks: list[np.ndarray] = []
    for step in range(1, STEPS + 1):
        before = _rows(step, 1, shares, 1.0)
        norm = float(before["powers"][:, 0] @ (np.full(PARAMS, fsdp * tp) if counts_copies else shares)) ** 0.5
        own = [_rows(step, 0, shares, 1.0), before, _rows(step, 1, shares, 1 / norm)]
        weights, taken, consumed = (Block(before.nbytes * (len(blocks) + index), PARAMS) for index in range(3))
        clips = (ClipCall("clip", tuple(range(PARAMS)), 1.0, 2.0, norm),)
        update = Update(step, Passes(1, dtypes=["fp32"]), "cpu", weights, taken, consumed, "clip", clips)
        lines.append(to_json(Line(update=dataclasses.replace(update, has_trained=True))))
        blocks += own
    for rank in range(fsdp * tp):
        (row, column), height, width = divmod(rank, tp), 256 // fsdp, 256 // tp
        pieces = []
        for number in range(PARAMS):
            columns = (column * width, (column + 1) * width) if is_split[number] else (0, 256)
            runs = (((row * height, (row + 1) * height),), (columns,))
            span = (0, height * (columns[1] - columns[0]))
            piece = Piece(f"layers.{number // 10}.part{number % 10}", (256, 256), "fp32", runs, span, "all")
            second = ("Shard", 1, 1) if is_split[number] else ("Replicate", 0, 1)
            places = {"axes": ("fsdp", "tp"), "places": (("Shard", 0, 1), second), "is_dtensor": True}
            pieces.append(dataclasses.replace(piece, order=(0, number), **places))  # type: ignore[arg-type]
        first = Line(Process(rank, fsdp * tp, 0.0, {}), {"fsdp": (row, fsdp), "tp": (column, tp)})
        (launch / f"rank-{rank}.jsonl").write_text("".join([to_json(first), to_json(Line(pieces=pieces)), *lines]))
        (launch / f"rank-{rank}.bin").write_bytes(b"".join(each.tobytes() for each in blocks))
    return folder


def main() -> None:
    """Print the time of a pass, and that of a failure with its diagnosis."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=256, choices=(64, 256, 1024, _MOST_SHARDS))
    launching.add_against(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, launching.trees(options.against) as trees:
        folder = Path(name)
        reference = write(folder / "one", 1, 1)
        for job, code in (("right", 0), ("wrong", 1)):
            recording = write(folder / job, options.ranks // TP, TP, counts_copies=job == "wrong")
            words: list[str | Path] = ["-c", _WITHOUT_TORCH, "compare", reference, recording, "--report-dir", folder]
            for label, tree in trees.items():
                used = launching.measured(tree, *words)
                assert used.code == code and ("is counted 8 times" in used.output) == bool(code), used.output
                print(
                    f"A {job} job of {STEPS} steps, {label}: {used.seconds:.1f} s, {used.mebibytes:,.0f} MiB.",
                    flush=True,
                )
            shutil.rmtree(recording)


if __name__ == "__main__":
    main()
