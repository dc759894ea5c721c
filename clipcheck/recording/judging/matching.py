"""Finds what the reference calls each tensor of a job. Stages and experts often number their own layers from 0."""

import itertools
from collections.abc import Sequence

from clipcheck.recording.judging.copies import Copies

Matches = dict[Copies, Copies]


def match(job: Sequence[Copies], reference: Sequence[Copies]) -> Matches:
    """Match by equal weights, then by neighbours, by name, and last by order. Some may be left without a match."""
    by_name: dict[str, list[Copies]] = {}
    by_weights: dict[tuple, list[Copies]] = {}
    for each in reference:
        by_weights.setdefault(_weights(each), []).append(each)
        for name in each.names:
            by_name.setdefault(name, []).append(each)
    alike = {each: by_weights.get(_weights(each), []) for each in job if not each.first.is_constant}
    matches = {each: others[0] for each, others in alike.items() if len(others) == 1}
    if _have_the_same_names(job, reference):
        matches = {}  # from one seed, a shard can draw the very weights of another parameter
    if any(set(each.names).isdisjoint(other.names) for each, other in matches.items()):
        _match_neighbours(job, reference, matches)
    for each in job:
        named = [other for name in each.names for other in by_name.get(name, ())]
        if named and each not in matches:
            matches[each] = min(named, key=lambda other: (_weights(other) != _weights(each), _is_apart(each, other)))
    is_whole = len(matches) == len(job) and len(set(matches.values())) == len(reference)
    return matches if is_whole else _match_in_order(job, reference) or matches


def _have_the_same_names(job: Sequence[Copies], reference: Sequence[Copies]) -> bool:
    return {each.first.piece.name for each in job} == {each.first.piece.name for each in reference}


def _match_in_order(job: Sequence[Copies], reference: Sequence[Copies]) -> Matches:
    """Stages that draw their own weights are matched if together they list the reference's shapes in order."""
    own, theirs = (sorted(copies, key=_place) for copies in (job, reference))
    if [_kind(each) for each in own] != [_kind(each) for each in theirs]:
        return {}
    return dict(zip(own, theirs, strict=True))


def _place(copies: Copies) -> tuple:
    return copies.first.stage, copies.first.ranks[0], copies.first.piece.order


def _kind(copies: Copies) -> tuple:
    return copies.first.piece.shape, _path(copies)[-1]


def _weights(copies: Copies) -> tuple:
    return copies.first.piece.shape, copies.first.weight_bits


def _is_apart(one: Copies, other: Copies) -> bool:
    return one.first.ranks[0] != other.first.ranks[0]


def _neighbours(found: Sequence[Copies]) -> list[tuple[Copies, Copies]]:
    """Return the pairs that follow one another in some rank's model."""
    by_rank: dict[int, list[tuple[tuple[int, int], Copies]]] = {}
    for each in found:
        for tensor in each.tensors:
            by_rank.setdefault(tensor.ranks[0], []).append((tensor.piece.order, each))
    lines = ([each for _, each in sorted(own, key=lambda pair: pair[0])] for own in by_rank.values())
    return list(dict.fromkeys(pair for line in lines for pair in itertools.pairwise(line)))


def _match_neighbours(job: Sequence[Copies], reference: Sequence[Copies], matches: Matches) -> None:
    """New biases and norm weights are all alike, so each goes with the matched tensor beside it.

    The closer the two are in the tree of modules, the surer the guide, so those are tried first.
    """
    pairs, theirs = _neighbours(job), _neighbours(reference)
    following, preceding = dict(theirs), {second: first for first, second in theirs}
    steps = [(first, second, following) for first, second in pairs]
    steps += [(second, first, preceding) for first, second in reversed(pairs)]
    kinships = [_kinship(known, unknown) for known, unknown, _ in steps]
    for least in sorted(set(kinships), reverse=True):
        for known, unknown, beside in itertools.compress(steps, (each >= least for each in kinships)):
            other = beside.get(matches[known]) if known in matches and unknown not in matches else None
            if other is not None and _weights(other) == _weights(unknown) and _path(other)[-1] == _path(unknown)[-1]:
                matches[unknown] = other


def _path(copies: Copies) -> list[str]:
    return copies.first.piece.name.split(".")


def _kinship(one: Copies, other: Copies) -> int:
    """Return how many modules hold both."""
    pairs = zip(_path(one), _path(other), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
