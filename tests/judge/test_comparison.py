"""The one comparison with a reference, and the one precision policy."""

from dataclasses import astuple

import numpy as np
import pytest
import torch

from clipcheck.capture.positions import plain_piece
from clipcheck.capture.summarising import Summariser
from clipcheck.core.precision import Precision
from clipcheck.judge.differences import Differences, Miss, PieceDifference
from clipcheck.judge.joining.snapshots import Wholes
from clipcheck.judge.reference import TensorComparison, Tolerance


def of_pieces(values, reference, make_miss):
    pieces = []
    for rank, (ours, theirs) in enumerate(zip(np.array_split(values, 3), np.array_split(reference, 3), strict=True)):
        pieces.append(PieceDifference("w", (rank,), rank, make_miss(ours, theirs), False, not ours.any()))
    return Differences.of_pieces(["w"], pieces)


def by_inner_products(values, reference):
    miss = values - reference
    return Miss.of_inner_products(reference @ reference, miss @ reference, miss @ miss)


def recorded(values):
    summary = Summariser(torch.device("cpu")).summarise(
        plain_piece("w", values.shape, "fp64"), torch.tensor(values), [2.0]
    )
    row = (True, summary.powers[2.0] ** 0.5, False, summary.sketch, np.uint64(summary.checksum), True)
    return Wholes(*(np.array([column]) for column in row))


@pytest.mark.parametrize("seed", range(12))
def test_elements_inner_products_and_sketches_give_the_same_differences(seed):
    random = np.random.default_rng(seed)
    reference = random.normal(size=900)
    values = random.choice([-2, 0.5, 1, 3]) * (reference + 10.0 ** -random.integers(1, 5) * random.normal(size=900))
    exact = of_pieces(values, reference, Miss.of_elements)
    assert exact.distance == pytest.approx(np.linalg.norm(values - reference))
    assert exact.factor == pytest.approx(values @ reference / (reference @ reference))
    assert exact.residual * exact.reference_norm == pytest.approx(np.linalg.norm(values - exact.factor * reference))
    assert np.array(astuple(of_pieces(values, reference, by_inner_products))[1:]) == pytest.approx(
        np.array(astuple(exact)[1:]), rel=1e-5
    )
    sketched = Differences.of_summaries(recorded(values), recorded(reference), np.array([True]))
    assert sketched.norm_ratio == pytest.approx(exact.norm_ratio)
    assert sketched.angle == pytest.approx(exact.angle, rel=0.25)


def test_pieces_with_different_factors_are_no_multiple():
    reference = np.ones(30)
    assert of_pieces(np.repeat([1.0, 2.0, 3.0], 10), reference, Miss.of_elements).angle > 0.3
    assert of_pieces(2 * reference, reference, Miss.of_elements).angle < 1e-15


@pytest.mark.parametrize(
    ("factor", "noise", "atol", "is_wrong"),
    [
        (1, 0.015, 0, False),
        (1, 0.03, 0, True),
        (1.005, 1e-3, 0, False),
        (1.007, 1e-3, 0, True),
        (1.007, 0.01, 0, False),
        (1, 1.0, 100, False),
        (2, 1e-3, 100, True),
        (0, 0, 100, True),
        (np.nan, 0, 100, True),
    ],
)
def test_in_fp16_a_factor_is_held_tighter_than_an_angle_and_even_below_the_noise(factor, noise, atol, is_wrong):
    random, precision, sizes = np.random.default_rng(0), Precision("fp16"), np.array([900])
    reference = random.normal(size=900)
    differences = of_pieces(factor * (reference + noise * random.normal(size=900)), reference, Miss.of_elements)
    tolerance = Tolerance(precision.rtol, precision.norm_rtol, atol, precision.zero_atol(np.array([atol]), sizes))
    assert TensorComparison(["w"], sizes, differences, tolerance).is_wrong.tolist() == [is_wrong]


@pytest.mark.parametrize(
    ("precision", "angles", "rtol"),
    [
        (Precision("fp32"), [0.01] * 3, 2**-12),
        (Precision("fp32", is_smooth=False), [], 12 * 2**-12),
        (Precision("bf16"), [0.001] * 3, 2**-4),
        (Precision("bf16"), [0.03, 0.03, 0.9], 0.12),
        (Precision("bf16", is_smooth=None), [0.01, 0.01, 0.9], 0.12),
        (Precision("bf16", is_smooth=None), [0.05] * 3, 0.25),
        (Precision("bf16", is_smooth=None), [0.1] * 3, 2**-4),
    ],
)
def test_only_what_looks_like_rounding_widens_the_comparison(precision, angles, rtol):
    assert precision.measured_rtol(np.array(angles)) == pytest.approx(rtol)
