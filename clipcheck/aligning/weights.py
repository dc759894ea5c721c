"""Plans which of a job's kept weights and buffers the reference loads."""

from collections.abc import Sequence

from clipcheck.aligning.records import Array, KeptBuffers, KeptPiece, KeptWeights, OtherState, Weights
from clipcheck.aligning.trials import TrialRun
from clipcheck.core.piece_tables import region_of
from clipcheck.judge.joining.model import JobModel
from clipcheck.judge.joining.tensors import ReplicaSet

Kept = dict[tuple[int, str], list[KeptPiece]]
"""The pieces of one step, by their rank and name."""


def kept_by_step(run: TrialRun) -> dict[int, Kept]:
    """Return the weights that a run kept."""
    steps: dict[int, Kept] = {}
    for rank, event in run.events(KeptWeights):
        for kept in event.pieces:
            steps.setdefault(event.step, {}).setdefault((rank, kept.piece.name), []).append(kept)
    return steps


def holders_of(replicas: ReplicaSet) -> list[tuple[int, str]]:
    """Return each rank that holds some of a tensor, with its name there."""
    return sorted((rank, tensor.piece.name) for tensor in replicas.tensors for rank in tensor.ranks)


def pieces_of(replicas: ReplicaSet, kept: Kept) -> list[KeptPiece]:
    """Return one copy of each part of a tensor, which is the first rank's. Master weights come last."""
    pieces: dict[tuple, KeptPiece] = {}
    for holder in holders_of(replicas):
        for piece in kept.get(holder, ()):
            pieces.setdefault((piece.is_master, region_of(piece.piece)), piece)
    return sorted(pieces.values(), key=lambda piece: piece.is_master)


def _shapes(parts: Sequence[ReplicaSet]) -> list[tuple[int, ...]]:
    return [part.first.piece.shape for part in parts]


def plan_weights(job: TrialRun, model: JobModel, reference: JobModel) -> Weights:
    """Return what each of the reference's ranks loads. Plain shards can follow only shards of the same shapes."""
    plan: Weights = {}
    for step, kept in kept_by_step(job).items():
        plan[step] = {}
        for param in model.params:
            theirs = [] if param.counterpart is None else reference.params[param.counterpart].parts
            if _shapes(param.parts) == _shapes(theirs):
                for part, counterpart in zip(param.parts, theirs, strict=True):
                    plan[step] |= dict.fromkeys(holders_of(counterpart), pieces_of(part, kept))
    return plan


def other_state(job: TrialRun, reference: TrialRun) -> list[str]:
    """Return the names of the buffers and untrained weights that the two runs start with different values of."""
    digests: list[dict[tuple[str, tuple[int, ...]], set[str]]] = [{}, {}]
    for run, of_run in zip((job, reference), digests, strict=True):
        for _, event in run.events(OtherState):
            for key, digest in event.digests.items():
                of_run.setdefault(key, set()).add(digest)
    return [key[0] for key, seen in digests[0].items() if digests[1].get(key, seen) != seen]


def plan_buffers(job: TrialRun, left_out: Sequence[str]) -> dict[int, dict[str, Array]]:
    """Return the buffers on which the job's ranks agree in each step.

    Those that the runs start with different values of are left out. One that the job forgot to initialise would
    otherwise become the reference's too.
    """
    seen: dict[tuple[int, str], set[Array]] = {}
    for _, event in job.events(KeptBuffers):
        for name, values in event.buffers.items():
            seen.setdefault((event.step, name), set()).add(values)
    plan: dict[int, dict[str, Array]] = {}
    for (step, name), copies in seen.items():
        if len(copies) == 1 and name not in left_out:
            plan.setdefault(step, {})[name] = copies.pop()
    return plan
