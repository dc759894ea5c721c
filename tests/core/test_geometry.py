"""The one geometry gives each rank the elements that torch's own placements give it. No test here needs ranks."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.distributed.tensor import Shard

from clipcheck.core.geometry import PARTIAL, REPLICATE, Place, box_shape, cut, flat_positions, shard, window
from clipcheck.torch_private import strided_shard


def torch_gives(whole, cuts):
    """Split as `distribute_tensor` does, one axis after the other."""
    for place, count, index in cuts:
        if place.splits:
            placement = Shard(place.dim) if place.kind == "Shard" else strided_shard(place.dim, place.split_factor)
            whole = placement._split_tensor(whole, count, with_padding=False)[0][index]
    return whole


def cuts_of_every_rank(places, sizes):
    for indices in itertools.product(*map(range, sizes)):
        yield list(zip(places, sizes, indices, strict=True))


def assert_selects(whole, box, expected):
    assert box_shape(box) == expected.shape
    assert torch.equal(whole[window(box)], expected)
    assert np.array_equal(whole.numpy()[window(box)], expected.numpy())
    size = expected.numel()
    for start in (0, size // 3):
        assert list(flat_positions(whole.shape, box, start, size)) == expected.flatten()[start:].tolist()


def test_a_lone_strided_shard_takes_its_share_of_each_stride():
    assert cut((8,), [(Place("_StridedShard", 0, 2), 2, 0)]) == (((0, 2), (4, 6)),)


@pytest.mark.parametrize("seed", range(5))
def test_random_placements_agree_with_torch(seed):
    random = np.random.default_rng(seed)
    for _ in range(60):
        shape = random.integers(1, 8, random.integers(1, 4)).tolist()
        sizes, places = random.integers(1, 4, random.integers(1, 4)).tolist(), []
        for _ in sizes:
            dim = int(random.integers(len(shape)))
            strided = Place("_StridedShard", dim, int(random.integers(2, 5)))
            places.append([shard(dim), shard(dim), strided, strided, REPLICATE, PARTIAL][random.integers(6)])
        # Releases of torch disagree on uneven strided shards, so those dims are made to divide.
        for dim in {place.dim for place in places if place.kind == "_StridedShard"}:
            of_dim = [(place, size) for place, size in zip(places, sizes, strict=True) if place.dim == dim]
            shape[dim] = math.prod(place.split_factor * size for place, size in of_dim)
        whole = torch.arange(math.prod(shape)).view(shape)
        for cuts in cuts_of_every_rank(places, sizes):
            assert_selects(whole, cut(shape, cuts), torch_gives(whole, cuts))


@pytest.mark.parametrize(("fsdp", "tp"), [(2, 2), (4, 2), (2, 3)])
def test_fsdp_cuts_what_tp_has_left_even_where_shards_are_uneven(fsdp, tp):
    for size in range(1, 20):
        whole = torch.arange(size)
        for of_fsdp, of_tp in cuts_of_every_rank([Place("_StridedShard", 0, tp), shard(0)], [fsdp, tp]):
            expected = torch_gives(whole, [of_tp, (shard(0), *of_fsdp[1:])])
            assert_selects(whole, cut((size,), [of_fsdp, of_tp]), expected)
