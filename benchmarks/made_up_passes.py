"""Writes the recording of a data-parallel job that never ran, with any weights on its microbatches and ranks.

Sketches are drawn at random, which is all that a fit of those weights sees of real ones. It needs no torch.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clipcheck.core import recording_format as records
from clipcheck.core.endings import Ending
from clipcheck.core.floats import FORMATS
from clipcheck.core.pieces import SIDE, Piece
from clipcheck.core.recording_format import BackwardPass, Block, ClipCall, Contributor, Line, LossTerm, Passes, Update

_WIDTH, _MAX_NORM, _TOKENS = 1024, 1e-3, 100


@dataclass(frozen=True)
class MadeUpJob:
    """A job under FSDP. Its gradients hold each cell times its weight, over the number of ranks."""

    weights: np.ndarray
    """By microbatch and rank."""
    params: int = 12
    dtype: str = "fp32"
    steps: int = 2
    seed: int = 0
    tokens: np.ndarray | None = None
    """By microbatch and rank. If they are given, each microbatch takes the mean over its own."""
    shared: float = 1.0
    """How much of each contribution all have in common, beside a part of its own of size 1."""

    def _contributions(self, step: int, rank: int) -> np.ndarray:
        shape = (self.params, SIDE * SIDE)
        common = np.random.default_rng([self.seed, step]).standard_normal(shape, np.float32)
        generator = np.random.default_rng([self.seed, step, rank + 1])
        return self.shared * common + generator.standard_normal((len(self.weights), *shape), np.float32)

    def _gradients(self, step: int) -> np.ndarray:
        microbatches, ranks = self.weights.shape
        total = np.zeros((self.params, SIDE * SIDE))
        for rank in range(ranks):
            total += np.tensordot(self.weights[:, rank], self._contributions(step, rank), 1) / ranks
        rounding = FORMATS[self.dtype].roundoff * np.sqrt(microbatches + ranks) / 3
        return total + rounding * total.std() * np.random.default_rng([self.seed, step, 0]).normal(size=total.shape)

    def write(self, folder: Path) -> Path:
        """Write it into a new folder, and return that."""
        launch = folder / "launch-made-up"
        launch.mkdir(parents=True)
        settings = records.Settings(self.steps)
        (launch / records.LAUNCH_FILE).write_text(records.to_json(records.Launch(1, "", (), "", "", "", settings)))
        (launch / records.ENDING_FILE).write_text(records.to_json(Ending("stopped")))
        gradients = [self._gradients(step) for step in range(1, self.steps + 1)]
        for rank in range(self.weights.shape[1]):
            lines, arrays = self._first_lines(rank), bytearray()
            for step, whole in enumerate(gradients, 1):
                lines += self._passes(step, rank, arrays)
                lines.append(Line(update=self._update(step, rank, whole, arrays)))
            (launch / f"rank-{rank}.jsonl").write_text("".join(map(records.to_json, lines)))
            (launch / f"rank-{rank}.bin").write_bytes(arrays)
        return folder

    def _first_lines(self, rank: int) -> list[Line]:
        ranks = self.weights.shape[1]
        runs = (((rank * _WIDTH // ranks, (rank + 1) * _WIDTH // ranks),), ((0, _WIDTH),))
        size = (runs[0][0][1] - runs[0][0][0]) * _WIDTH
        shard = Piece("", (_WIDTH, _WIDTH), self.dtype, runs, (0, size), "all", ("fsdp",), (("Shard", 0, 1),), True)
        pieces = [
            dataclasses.replace(shard, name=f"{number}.weight", order=(0, number)) for number in range(self.params)
        ]
        return [Line(records.Process(rank, ranks, 0.0, {}), {"fsdp": (rank, ranks)}), Line(pieces=pieces)]

    def _passes(self, step: int, rank: int, arrays: bytearray) -> list[Line]:
        lines = []
        for index, sketches in enumerate(self._contributions(step, rank)):
            rows = np.zeros(self.params, records.CONTRIBUTION_ROW)
            rows["contributor"], rows["power"], rows["sketch"] = range(self.params), (sketches**2).mean(1), sketches
            count = _TOKENS if self.tokens is None else int(self.tokens[index, rank])
            total = 1 / len(self.weights)
            loss = LossTerm(records.CROSS_ENTROPY, "fp32", total / count, total, count)
            backward = BackwardPass(step, index, len(arrays), self.params, losses=(loss,), loss_value=rank + 1.0)
            lines.append(Line(backward=dataclasses.replace(backward, inputs=index + 1)))
            arrays += rows.tobytes()
        contributors = [
            Contributor(step, number, f"{number}.weight", "all", (_WIDTH, _WIDTH), _WIDTH**2, self.dtype)
            for number in range(self.params)
        ]
        return [*lines, Line(contributors=contributors)]

    def _update(self, step: int, rank: int, gradients: np.ndarray, arrays: bytearray) -> Update:
        ranks, norm = self.weights.shape[1], float(np.sqrt((gradients**2).mean(1).sum()))
        weights = np.random.default_rng(self.seed).normal(size=gradients.shape)
        blocks = []
        for kind, whole in enumerate((weights, gradients, gradients * _MAX_NORM / norm)):
            rows = np.zeros(self.params, records.row_type(1, False))
            rows["piece"], rows["has_checksum"], rows["sketch"] = range(self.params), True, whole / ranks
            rows["powers"][:, 0] = (whole**2).mean(1) / ranks
            rows["checksum"] = np.random.default_rng([step, rank, kind]).integers(2**60, size=self.params)
            blocks.append(Block(len(arrays), self.params))
            arrays += rows.tobytes()
        clips = (ClipCall("clip", tuple(range(self.params)), _MAX_NORM, 2.0, norm),)
        passes = Passes(len(self.weights), dtypes=[self.dtype])
        return Update(step, passes, "cpu", blocks[0], blocks[1], blocks[2], "clip", clips, has_trained=True)
