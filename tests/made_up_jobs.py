"""Writes the recording of a job that never ran, with the recorder's own summaries. It needs no ranks.

The whole weights and gradients come from the seed. A test plants a bug by overriding one method of `Job`.
"""

import dataclasses
import itertools
import json
import math
import zlib

import numpy as np
import torch

from clipcheck import cli
from clipcheck.capture import positions
from clipcheck.capture.summarising import Summariser
from clipcheck.core import recording_format as records
from clipcheck.core.endings import Ending
from clipcheck.core.floats import FORMATS, round_to
from clipcheck.core.geometry import PARTIAL, REPLICATE, Place, box_shape, whole_box
from clipcheck.core.pieces import Piece
from clipcheck.core.recording_format import ClipCall, Line, Passes, Process, Update, to_json
from clipcheck.recording.rank import snapshots
from clipcheck.recording.rank.writing import RankWriter

SHAPES = {
    "embed.weight": (23, 12),
    **{
        f"layers.{index}.{name}": shape
        for index in range(2)
        for name, shape in {
            "norm.weight": (12,),
            "up.weight": (20, 12),
            "up.bias": (20,),
            "down.weight": (12, 20),
        }.items()
    },
}
FSDP = {"": (Place("Shard", 0),)}
FSDP_TP = {
    "norm": (Place("Shard", 0), REPLICATE),
    "down": (Place("Shard", 0), Place("Shard", 1)),
    "": (Place("_StridedShard", 0, 2), Place("Shard", 0)),
}
SUMMARISER = Summariser(torch.device("cpu"))


def draw(shape, *key):
    return np.random.default_rng(zlib.crc32(repr(key).encode())).normal(size=shape)


class RankWriter(RankWriter):
    def __init__(self, folder, rank, size):
        super().__init__(folder)
        self._stem = folder / f"rank-{rank}-made-up"
        self.write(Line(Process(rank, size, 0.0, {"torch": "2.13.0"}, "gloo" if size > 1 else "")))


@dataclasses.dataclass
class Job:
    mesh: dict = dataclasses.field(default_factory=dict)
    places: dict = dataclasses.field(default_factory=dict)
    """Placements on the last axes, by a part of the name. A parameter that has none is a plain, whole tensor."""
    is_plain: bool = False
    """Whether the shards are plain tensors, which say nothing of their positions."""
    seed: int = 0
    data_seed: int = 0
    dtype: str = "fp32"
    norm_dtype: str = ""
    """That of the returned norm, if it is not the gradients'."""
    noise: float = 0.0
    max_norm: float = 1.0
    p: float = 2.0
    found_by: str = "clip"
    steps: int = 3
    passes: dict = dataclasses.field(default_factory=dict)
    has_trained: bool = True
    stalled: str = ""
    """A part of the names of the gradients that may have stalled."""
    ending: str = "stopped"

    def name(self, name, where):
        """Return what the rank calls a parameter, or None if it does not hold it."""
        return name

    def weight(self, name, step, where):
        if name.endswith(("bias", "norm.weight")):
            return np.full(SHAPES[name], float(name.endswith("weight")))
        return draw(SHAPES[name], self.seed, name)

    def gradient(self, name, step, where):
        whole = draw(SHAPES[name], self.data_seed, name, step) * (1 + len(name) % 3)
        return whole * (1 + self.noise * draw(SHAPES[name], "noise", self.mesh, name, step))

    def norm(self, true_norm, held, where):
        """`held` has each rank's coordinates and local gradients."""
        return true_norm

    def is_given(self, name, where):
        """Return whether the rank gives a gradient to its clip."""
        return True

    def clipped(self, name, gradient, coefficient, where):
        return gradient * coefficient

    def _piece(self, name, where, rank):
        own, shape = self.name(name, where), SHAPES[name]
        places = next((places for part, places in self.places.items() if part in name), ())
        piece = Piece(own, shape, self.dtype, whole_box(shape), (0, math.prod(shape)), f"rank {rank}")
        piece = dataclasses.replace(piece, order=(0, list(SHAPES).index(name)))
        if not places:
            return piece
        axes = list(self.mesh)[-len(places) :]
        cuts = [(axis, place, self.mesh[axis], where[axis]) for axis, place in zip(axes, places, strict=True)]
        mesh = repr([index for axis, index in where.items() if axis not in axes])
        team = rank - where[axes[-1]] if places[-1] == PARTIAL else None
        return dataclasses.replace(positions.split(piece, shape, cuts, mesh), is_dtensor=True, team=team)

    def _local(self, piece, whole):
        return round_to(whole.ravel()[piece.selector(0, piece.size)], self.dtype)

    def _block(self, writer, rank, pieces, values):
        summaries = []
        for name, own in values.items():
            piece = pieces[name]
            if self.is_plain:
                shape = box_shape(piece.runs)
                plain = Piece(piece.name, shape, self.dtype, whole_box(shape), (0, own.size), f"rank {rank}")
                piece = dataclasses.replace(plain, order=piece.order)
            tensor = torch.tensor(own, dtype=getattr(torch, FORMATS[self.dtype].torch_name))
            summary = SUMMARISER.summarise(piece, tensor, (2.0, 1.0, math.inf))
            summaries.append(summary._replace(is_constant=len(set(own)) == 1))
        return snapshots.write_block(writer, summaries), tuple(writer.number(each.piece) for each in summaries)

    def write(self, folder):
        launch = folder / "launch-made-up"
        launch.mkdir(parents=True)
        settings = records.Settings(self.steps)
        (launch / "launch.json").write_text(to_json(records.Launch(1, "", ("train",), "", "node", "", settings)))
        (launch / "ending.json").write_text(to_json(Ending(self.ending, int(self.ending == "failed"))))
        wheres = [
            dict(zip(self.mesh, each, strict=True)) for each in itertools.product(*map(range, self.mesh.values()))
        ]
        writers = [RankWriter(launch, rank, len(wheres)) for rank in range(len(wheres))]
        pieces = [
            {name: self._piece(name, where, rank) for name in SHAPES if self.name(name, where)}
            for rank, where in enumerate(wheres)
        ]
        for writer, where in zip(writers, wheres, strict=True):
            writer.write(Line(axes={axis: (where[axis], size) for axis, size in self.mesh.items()}))
        for step in range(1, self.steps + 1):
            self._write_step(step, wheres, writers, pieces)
        return folder

    def _write_step(self, step, wheres, writers, pieces):
        held, self.step = [], step
        for where, own in zip(wheres, pieces, strict=True):
            wholes = {name: self.gradient(name, step, where) for name in own}
            local = {name: self._local(own[name], whole) for name, whole in wholes.items() if whole is not None}
            held.append((where, local))
        slots = {}
        for (where, local), own in zip(held, pieces, strict=True):
            for name, values in local.items():
                if not self.is_given(name, where):
                    continue
                terms = slots.setdefault((name, own[name].runs), (own[name].team, []))
                if not terms[1] or (terms[0] is not None and terms[0] == own[name].team):
                    terms[1].append(values)
        true_norm = float(np.linalg.norm(np.concatenate([sum(terms) for _, terms in slots.values()]), self.p))
        for rank, ((where, local), writer, own) in enumerate(zip(held, writers, pieces, strict=True)):
            norm = float(round_to(self.norm(true_norm, held, where), self.norm_dtype or self.dtype))
            coefficient = min(1.0, self.max_norm / (norm + 1e-6))
            given = {name: each for name, each in local.items() if self.is_given(name, where)}
            after = local | {
                name: round_to(self.clipped(name, each, coefficient, where), self.dtype) for name, each in given.items()
            }
            start = {name: self._local(piece, self.weight(name, step, where)) for name, piece in own.items()}
            whole_terms = {name: dataclasses.replace(piece, team=None) for name, piece in own.items()}
            weights, _ = self._block(writer, rank, whole_terms, start)
            (before, numbers), (consumed, _) = (self._block(writer, rank, own, each) for each in (given, after))
            clips = (ClipCall("clip", numbers, self.max_norm, self.p, norm),) if self.found_by == "clip" else ()
            passes = Passes(
                **{"backwards": 1, "rows": [self.data_seed], "bags": [self.data_seed], "dtypes": [self.dtype]}
                | self.passes
            )
            update = Update(
                step, passes, "cpu", weights, before, consumed, self.found_by, clips, has_trained=self.has_trained
            )
            stalled = [writer.number(piece) for name, piece in own.items() if self.stalled and self.stalled in name]
            writer.write(Line(update=dataclasses.replace(update, stalled=tuple(stalled))))


def power_of(local, part=""):
    """Return the sum of the squares of the gradients that have this in their names."""
    return sum(float(values @ values) for name, values in local.items() if part in name)


def compare(folder, *jobs, options=()):
    """Write the jobs, and return the exit code of `clipcheck compare` with the result of the last."""
    paths = [job.write(folder / f"job{number}") for number, job in enumerate(jobs)]
    code = cli.main(["compare", *map(str, paths), f"--report-dir={folder / 'report'}", *options])
    result = json.loads((folder / "report/results.jsonl").read_text().splitlines()[-2])
    assert "diagnosis_error" not in result, result["diagnosis_error"]
    return code, result
