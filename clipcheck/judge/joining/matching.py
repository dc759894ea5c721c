"""Finds what the reference calls each tensor of a job. Stages and experts often number their own layers from 0."""

import itertools
from collections.abc import Sequence

from clipcheck.judge.joining.tensors import ReplicaSet

Matches = dict[ReplicaSet, ReplicaSet]


def match(job: Sequence[ReplicaSet], reference: Sequence[ReplicaSet]) -> Matches:
    """Match by equal weights, then by neighbours, by name, and last by order. Some may be left without a match."""
    by_name: dict[str, list[ReplicaSet]] = {}
    by_weights: dict[tuple, list[ReplicaSet]] = {}
    for tensor in reference:
        by_weights.setdefault(_weights(tensor), []).append(tensor)
        for name in tensor.names:
            by_name.setdefault(name, []).append(tensor)
    alike = {tensor: by_weights.get(_weights(tensor), []) for tensor in job if not tensor.first.is_constant}
    matches = {tensor: others[0] for tensor, others in alike.items() if len(others) == 1}
    if _have_the_same_names(job, reference):
        matches = {}  # from one seed, a shard can draw the very weights of another parameter
    if any(set(tensor.names).isdisjoint(other.names) for tensor, other in matches.items()):
        _match_neighbours(job, reference, matches)
    for tensor in job:
        named = [other for name in tensor.names for other in by_name.get(name, ())]
        if named and tensor not in matches:
            matches[tensor] = min(
                named, key=lambda other: (_weights(other) != _weights(tensor), _is_apart(tensor, other))
            )
    is_whole = len(matches) == len(job) and len(set(matches.values())) == len(reference)
    return matches if is_whole else _match_in_order(job, reference) or matches


def _have_the_same_names(job: Sequence[ReplicaSet], reference: Sequence[ReplicaSet]) -> bool:
    return {tensor.first.piece.name for tensor in job} == {tensor.first.piece.name for tensor in reference}


def _match_in_order(job: Sequence[ReplicaSet], reference: Sequence[ReplicaSet]) -> Matches:
    """Stages that draw their own weights are matched if together they list the reference's shapes in order."""
    ours, theirs = (sorted(tensors, key=_place) for tensors in (job, reference))
    if [_kind(tensor) for tensor in ours] != [_kind(tensor) for tensor in theirs]:
        return {}
    return dict(zip(ours, theirs, strict=True))


def _place(tensor: ReplicaSet) -> tuple:
    return tensor.first.stage, tensor.first.ranks[0], tensor.first.piece.order


def _kind(tensor: ReplicaSet) -> tuple:
    return tensor.first.piece.shape, _path(tensor)[-1]


def _weights(tensor: ReplicaSet) -> tuple:
    return tensor.first.piece.shape, tensor.first.weight_bits


def _is_apart(one: ReplicaSet, other: ReplicaSet) -> bool:
    return one.first.ranks[0] != other.first.ranks[0]


def _neighbours(tensors: Sequence[ReplicaSet]) -> list[tuple[ReplicaSet, ReplicaSet]]:
    """Return the pairs that follow one another in some rank's model."""
    by_rank: dict[int, list[tuple[tuple[int, int], ReplicaSet]]] = {}
    for replicas in tensors:
        for tensor in replicas.tensors:
            by_rank.setdefault(tensor.ranks[0], []).append((tensor.piece.order, replicas))
    lines = ([replicas for _, replicas in sorted(placed, key=lambda pair: pair[0])] for placed in by_rank.values())
    return list(dict.fromkeys(pair for line in lines for pair in itertools.pairwise(line)))


def _match_neighbours(job: Sequence[ReplicaSet], reference: Sequence[ReplicaSet], matches: Matches) -> None:
    """New biases and norm weights are all alike, so each goes with the matched tensor beside it.

    The closer the two are in the tree of modules, the surer the guide, so those are tried first.
    """
    pairs, theirs = _neighbours(job), _neighbours(reference)
    following, preceding = dict(theirs), {second: first for first, second in theirs}
    steps = [(first, second, following) for first, second in pairs]
    steps += [(second, first, preceding) for first, second in reversed(pairs)]
    kinships = [_kinship(known, unknown) for known, unknown, _ in steps]
    for least in sorted(set(kinships), reverse=True):
        for known, unknown, beside in itertools.compress(steps, (kinship >= least for kinship in kinships)):
            other = beside.get(matches[known]) if known in matches and unknown not in matches else None
            if other is not None and _weights(other) == _weights(unknown) and _path(other)[-1] == _path(unknown)[-1]:
                matches[unknown] = other


def _path(tensor: ReplicaSet) -> list[str]:
    return tensor.first.piece.name.split(".")


def _kinship(one: ReplicaSet, other: ReplicaSet) -> int:
    """Return how many modules hold both."""
    pairs = zip(_path(one), _path(other), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
