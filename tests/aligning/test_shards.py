"""Where plain shards are found to lie, in made-up recordings."""

import numpy as np
import pytest

from clipcheck.aligning import shards
from clipcheck.aligning.records import KeptPiece, store_array
from clipcheck.core.declarations import DeclaredShard
from clipcheck.core.geometry import REPLICATE, Place, box_shape
from clipcheck.judge.joining.model import JobModel
from clipcheck.recording.declarations import read_declarations
from clipcheck.recording.reading import read_recording
from tests.made_up_jobs import SHAPES, Job

ROWS, COLUMNS = Place("Shard", 0), Place("Shard", 1)


def recorded(job, folder, keeps_axes=False):
    recording, kept = read_recording(job.write(folder)), {}
    for number, rank in enumerate(recording.ranks):
        where = {axis: index for axis, (index, _) in rank.axes.items()}
        rank.axes = rank.axes if keeps_axes else {}
        for piece in rank.pieces:
            values = job._local(job._piece(piece.name, where, number), job.weight(piece.name, 1, where))
            stored = store_array(folder, values.reshape(box_shape(piece.runs)))
            kept[number, piece.name] = [KeptPiece(piece, stored, is_master=False)]
    return recording, kept


def infer(folder, job, batches, keeps_axes=False):
    reference, theirs = recorded(Job(), folder / "one")
    recording, kept = recorded(job, folder / "job", keeps_axes)
    return shards.infer(JobModel(recording, JobModel(reference)), JobModel(reference), kept, theirs, batches)


def along(axis, up=ROWS, **more):
    return (
        DeclaredShard("layers.*.up.weight", 0, axis, **more),
        DeclaredShard("layers.*.up.bias", 0, axis, **more),
        DeclaredShard("layers.*.down.weight", 1, axis, more.get("length")),
    )


def test_a_job_without_plain_shards_needs_nothing(tmp_path):
    assert infer(tmp_path, Job({"fsdp": 2}, {"": (ROWS,)}), [0, 1]) is None


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("mesh", [{"dp": 2, "tp": 2}, {"tp": 2, "dp": 2}])
def test_the_axis_is_found_among_unnamed_ranks(tmp_path, mesh, seed):
    def on_tp(place):
        return tuple(place if axis == "tp" else REPLICATE for axis in mesh)

    job = Job(mesh, {"up": on_tp(ROWS), "down": on_tp(COLUMNS)}, is_plain=True, seed=seed)
    inferred = infer(tmp_path, job, [0, 0, 1, 1] if next(iter(mesh)) == "dp" else [0, 1, 0, 1])
    assert (list(inferred.declarations.mesh.items()), inferred.declarations.shard) == (list(mesh.items()), along("tp"))
    assert (inferred.unknown, len(inferred.guessed)) == ([], 6 * seed)


def test_uneven_shards_lie_along_the_jobs_own_axis(tmp_path):
    job = Job({"model": 3}, {"up": (ROWS,), "down": (COLUMNS,)}, is_plain=True)
    declarations = infer(tmp_path, job, [0] * 3, keeps_axes=True).declarations
    assert (declarations.mesh, declarations.shard) == ({}, along("model", length=20))


def test_the_references_weights_show_fused_tensors(tmp_path):
    job = Job({"tp": 2}, {"up": (Place("_StridedShard", 0, 2),), "down": (COLUMNS,)}, is_plain=True)
    inferred = infer(tmp_path, job, [0, 0])
    assert inferred.declarations.shard == along("tp", fused=2)
    (tmp_path / "declare.toml").write_text(shards.as_toml(inferred))
    assert read_declarations(tmp_path / "declare.toml") == inferred.declarations


def test_shards_in_an_unknown_order_are_left_to_the_user(tmp_path):
    class Shuffled(Job):
        def weight(self, name, step, where):
            whole = super().weight(name, step, where)
            return whole[np.roll(np.arange(SHAPES[name][0]), 3)] if name == "layers.0.up.weight" else whole

    inferred = infer(tmp_path, Shuffled({"tp": 2}, {"up": (ROWS,), "down": (COLUMNS,)}, is_plain=True), [0, 0])
    assert inferred.unknown == ["layers.0.up.weight"]
    assert '[[shard]]    # check this one\nnames = "layers.*.up.weight"\ndim = 0' in shards.as_toml(inferred)
