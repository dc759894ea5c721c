"""Summaries add up to those of the whole tensor, however it is cut."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from clipcheck.capture import positions, summarising
from clipcheck.core.geometry import Place
from clipcheck.judge.joining.sketches import lengths
from tests.made_up_jobs import SUMMARISER, draw

NORMS = (2.0, 1.0, math.inf)
SHAPES = st.lists(st.integers(1, 9), max_size=4).map(tuple)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64])


def summary(whole, piece=None):
    piece = piece or positions.plain_piece("w", whole.shape, "")
    return SUMMARISER.summarise(piece, whole.reshape(-1)[piece.selector(0, piece.size)], NORMS)


def assert_adds_up(whole, pieces):
    expected, parts = summary(whole), [summary(whole, piece) for piece in pieces if piece.size]
    assert sum(part.checksum for part in parts) % 2**64 == expected.checksum
    values = whole.double().abs()
    assert sum(part.powers[2.0] for part in parts) == pytest.approx(float(values.square().sum()), rel=1e-6)
    assert sum(part.powers[1.0] for part in parts) == pytest.approx(float(values.sum()), rel=1e-6)
    assert max(part.powers[math.inf] for part in parts) == float(values.max())
    assert lengths((sum(part.sketch for part in parts) - expected.sketch)[None]) <= 2e-6 * expected.powers[2.0] ** 0.5


@given(SHAPES.filter(len), DTYPES, st.data())
def test_shards_add_up(shape, dtype, data):
    dims = st.integers(0, len(shape) - 1)
    places = st.one_of(
        st.builds(Place, st.just("Shard"), dims, st.just(1)),
        st.builds(Place, st.just("_StridedShard"), dims, st.just(2)),
    )
    mesh = data.draw(st.lists(st.tuples(places, st.integers(1, 3)), min_size=1, max_size=2))
    plain = positions.plain_piece("w", shape, "")
    pieces = [
        positions.split(plain, shape, [("axis", *own, index) for own, index in zip(mesh, indices, strict=True)], "")
        for indices in itertools.product(*(range(size) for _, size in mesh))
    ]
    assert_adds_up(torch.tensor(draw(shape, shape), dtype=dtype), pieces)


@given(SHAPES, DTYPES, st.data())
def test_flat_fragments_add_up(shape, dtype, data):
    size, plain = math.prod(shape), positions.plain_piece("w", shape, "")
    cuts = sorted([0, size, *data.draw(st.lists(st.integers(0, size), max_size=3))])
    pieces = [dataclasses.replace(plain, span=span) for span in itertools.pairwise(cuts)]
    assert_adds_up(torch.tensor(draw(shape, shape), dtype=dtype), pieces)


@pytest.mark.parametrize("shape", [(20_000, 3), (3, 20_000), (700_001,), (900, 900)])
def test_tensors_longer_than_a_period_or_a_chunk_add_up(shape):
    plain = positions.plain_piece("w", shape, "")
    pieces = [positions.split(plain, shape, [("axis", Place("Shard", -1), 3, index)], "") for index in range(3)]
    assert_adds_up(torch.tensor(draw(shape, 1), dtype=torch.float32), pieces)


def test_strides_play_no_part():
    whole = torch.tensor(draw((7, 5), 1), dtype=torch.float32)
    strided = SUMMARISER.summarise(positions.plain_piece("w", (7, 5), ""), whole.T.contiguous().T, NORMS)
    assert strided.checksum == summary(whole).checksum


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_checksum_shows_a_bit_a_swap_and_any_two_signs(dtype):
    whole = torch.tensor(draw(16, 1), dtype=dtype)
    changed = [whole.index_put((torch.tensor(at),), whole[at].nextafter(whole[at] * 2)) for at in range(16)]
    for pair in map(torch.tensor, itertools.combinations(range(16), 2)):
        changed += [whole.index_put((pair,), whole[pair.flip(0)]), whole.index_put((pair,), -whole[pair])]
    assert len({summary(each.view(4, 4)).checksum for each in [whole, *changed]}) == 1 + len(changed)


def test_the_largest_bits_are_added_exactly():
    whole = torch.full((2, 8192), torch.finfo(torch.float32).max)
    plain = positions.plain_piece("w", whole.shape, "")
    parts = [summary(whole, dataclasses.replace(plain, span=(start, start + 64))) for start in range(0, 16384, 64)]
    assert sum(part.checksum for part in parts) % 2**64 == summary(whole).checksum


@pytest.mark.parametrize("rank", [1, 64])
def test_a_sketch_shows_a_norm_within_the_spread_that_the_judge_allows(rank):
    wholes = [torch.tensor(draw((64, rank), seed) @ draw((rank, 64), -seed)) for seed in range(1, 101)]
    ratios = lengths(np.array([summary(each).sketch for each in wholes])) / [float(each.norm()) for each in wholes]
    assert 1 / 3 < ratios.min() < 1 < ratios.max() < 3


def test_a_job_that_rounds_its_matrix_products_gets_an_exact_sketch(monkeypatch):
    monkeypatch.setattr(summarising, "matmul_dtype", lambda device: "tf32")
    whole = torch.tensor(draw((8, 300), 1), dtype=torch.float32)
    piece = positions.plain_piece("w", whole.shape, "")
    sketch = summarising.Summariser(torch.device("cpu")).summarise(piece, whole, NORMS).sketch
    assert sketch == pytest.approx(summary(whole.double()).sketch, rel=1e-10)
