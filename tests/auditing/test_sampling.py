"""What an audit computes on the gradients' device: samples, checksums and copies. No test here needs ranks."""

import itertools
import math

import numpy as np
import pytest
import torch

from clipcheck.auditing import sampling
from clipcheck.auditing.measuring import measure
from clipcheck.capture import chunks
from clipcheck.capture.chunks import Elements, Workspace
from clipcheck.core import bounds
from clipcheck.core.expected import ClipArguments, expect_from_norms
from clipcheck.core.floats import FORMATS, round_to, spacing
from clipcheck.core.observation import RankCapture, Reading, assemble
from clipcheck.core.param_layout import RankLayout
from clipcheck.core.shards import Sample, Shard
from clipcheck.judge.calls import judge_call

CPU = torch.device("cpu")
SHAPES = [(9001,), (37, 301), (3, 4, 1025), (2, 5000), (7, 9), ()]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CPU_CHUNK", 4 * chunks.ROW)


@pytest.fixture(autouse=True)
def one_thread():
    """Small operations on several threads wait for each other, which is very slow on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def as_tensor(values, dtype):
    return torch.tensor(round_to(values, dtype)).to(getattr(torch, FORMATS[dtype].torch_name))


def draw_gradient(random, dtype, shape):
    """Return ordinary values, subnormal ones, a mix of both, or a few values that tie, with some zeros."""
    values = random.standard_normal(shape)
    smallest = 2.0 ** FORMATS[dtype].lowest_exponent
    kind = random.choice(["ordinary", "subnormal", "mixed", "ties"])
    if kind == "subnormal":
        values = values * 40 * smallest
    if kind == "mixed":
        values = np.where(random.random(shape) < 0.1, values * 9 * smallest, values)
    if kind == "ties":
        values = np.round(values * 2) / 2
    return round_to(np.where(random.random(shape) < 0.05, 0.0, values), dtype)


def draw_clip(random, values, coefficient, dtype):
    """Return the result of an exact, a right or a wrong clip, in which up to two elements anywhere are then spoilt."""
    roundoff, smallest = FORMATS[dtype].roundoff, 2.0 ** FORMATS[dtype].lowest_exponent
    factors = [coefficient, float(round_to(coefficient, dtype)), coefficient * (1 + 3 * roundoff), coefficient * 1.5]
    flat = np.array(round_to(random.choice(factors, p=[0.35, 0.35, 0.2, 0.1]) * values, dtype)).reshape(-1)
    for _ in range(random.integers(3)):
        at = random.choice([0, flat.size - 1, random.integers(flat.size)], p=[0.1, 0.1, 0.8])
        near = [flat[at] * (1 + steps * roundoff) for steps in (2, 4, 40)] + [flat[at] + n * smallest for n in (1, 3)]
        flat[at] = random.choice([*near, *near, values.flat[at], -flat[at], 0.0, math.nan, math.inf])
    return round_to(flat.reshape(values.shape), dtype)


def as_elements(random, terms, dtype):
    """Stand in for the first rank of a team. The other terms lie beside its own, in the same chunk."""
    if len(terms) == 1:
        tensor = as_tensor(terms[0], dtype)
        if tensor.ndim > 1 and random.random() < 0.5:
            tensor = tensor.mT.contiguous().mT
        return Elements(tensor, CPU)
    stacked = as_tensor(np.stack(terms, -1), dtype)

    class Team(Elements):
        def own(self, chunk):
            return stacked[chunk.key]

    return Team(stacked[..., 0], CPU, terms=len(terms), add_terms=lambda values: values.double().sum(-1))


def judge(expected, before, after):
    reading = Reading(expected.norm, expected.norm)
    return judge_call(assemble(expected, [], [RankCapture(reading, [before], [after])]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("terms", [1, 2])
@pytest.mark.parametrize("dtype", FORMATS)
def test_judging_the_sample_equals_judging_every_element(dtype, terms):
    grades, workspace = set(), Workspace(CPU)
    for seed in range(150 if terms == 1 else 50):
        random = np.random.default_rng(seed)
        shape = SHAPES[seed % len(SHAPES)]
        given = [draw_gradient(random, dtype, shape) for _ in range(terms)]
        norm = 1.0
        if random.random() < 0.05:
            given[0].flat[random.integers(given[0].size)] = norm = random.choice([math.nan, math.inf])
        max_norm = random.choice(
            [0.0, 0.25, 2.0, random.random(), 1e-4 * random.random()], p=[0.05, 0.1, 0.2, 0.5, 0.15]
        )
        expected = expect_from_norms(norm, [bounds.Summand(dtype, norm, 1)], ClipArguments(2, max_norm, 0.0), 1)
        clipped = [draw_clip(random, term, expected.coefficient, dtype) for term in given]

        part = RankLayout(shape, None, (), (0,))
        magnitude = np.abs(given).sum(0).ravel() if terms > 1 else None
        before, after = (np.ravel(np.sum(side, 0) if terms > 1 else side) for side in (given, clipped))
        whole = judge(
            expected, Shard("w", (0,), dtype, part, before, magnitude, terms), Shard("w", (0,), dtype, part, after)
        )

        sides = as_elements(random, given, dtype), as_elements(random, clipped, dtype)
        (few,) = sampling.sample([sampling.Sampler(*sides, expected, workspace)], expected)
        sample = Sample(few.positions.tolist(), 0.0, 0.0, 0)
        sampled = judge(
            expected,
            Shard("w", (0,), dtype, part, few.before, few.magnitude if terms > 1 else None, terms, sample),
            Shard("w", (0,), dtype, part, few.after, sample=sample),
        )
        assert repr(sampled) == repr(whole), seed
        assert len(few.positions) < 10
        assert np.isfinite(few.before).all() == np.isfinite(before).all(), seed
        assert np.isfinite(few.after).all() == np.isfinite(after).all(), seed
        grades |= {check.grade for name, check in whole.checks.items() if name == "grads"}
    assert len(grades) == 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("norm", [1.0, math.inf])
def test_gradients_that_are_sampled_together_keep_the_samples_that_they_get_alone(norm):
    random, workspace, sides = np.random.default_rng(0), Workspace(CPU), []
    expected = expect_from_norms(norm, [bounds.Summand("fp32", norm, 1)], ClipArguments(2, 0.3, 0.0), 1)
    for number in range(70):
        dtype, terms = random.choice(["bf16", "fp32"]), random.choice([1, 1, 2])
        given = [draw_gradient(random, dtype, SHAPES[number % len(SHAPES)]) for _ in range(terms)]
        clipped = [draw_clip(random, term, expected.coefficient, dtype) for term in given]
        sides.append((as_elements(random, given, dtype), as_elements(random, clipped, dtype)))

    def sample(pairs):
        return sampling.sample([sampling.Sampler(*pair, expected, workspace) for pair in pairs], expected)

    np.testing.assert_equal(sample(sides), [sample([pair])[0] for pair in sides])


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_a_wrong_element_is_kept_beside_larger_errors_that_subnormals_allow(dtype):
    expected = expect_from_norms(1.0, [bounds.Summand(dtype, 1.0, 1)], ClipArguments(2, 1 / 3, 0.0), 1)
    before = np.zeros(9000)
    before[[0, 3000]], before[[6000, 8000]] = 2 * 2.0 ** FORMATS[dtype].lowest_exponent, (3.0, 8.0)
    after = round_to(before / 3, dtype)
    after[3000], after[6000] = 0.0, 1.25
    sides = (Elements(as_tensor(values, dtype), CPU) for values in (before, after))
    assert 6000 in sampling.sample([sampling.Sampler(*sides, expected, Workspace(CPU))], expected)[0].positions


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_the_device_rounds_as_the_judge_does_at_and_beside_ties(dtype):
    random = np.random.default_rng(0)
    values = round_to(random.standard_normal(chunks.ROW), dtype)
    values[::2] = random.integers(-300, 300, chunks.ROW // 2) * 2.0 ** FORMATS[dtype].lowest_exponent
    rows = (values + spacing(values, dtype) / 2) * np.array([[1 - 2.0**-45], [1], [1 + 2.0**-45]])
    rounded = sampling.round_rows(torch.tensor(rows), getattr(torch, FORMATS[dtype].torch_name), Workspace(CPU))
    assert np.array_equal(rounded.double().numpy(), round_to(rows, dtype))


def checksum(tensor):
    return measure(Elements(tensor, CPU), 2, Workspace(CPU)).checksum


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_checksum_shows_any_changed_bit_and_any_swap_but_not_the_sign_of_zero(dtype):
    tensor = as_tensor(np.random.default_rng(0).standard_normal(5000), dtype)
    tensor[7], tensor[9] = 0.0, -tensor[8]
    changed = []
    for at, bit in itertools.product((0, 2048, 4999), range(8 * tensor.element_size())):
        changed.append(tensor.clone())
        changed[-1].view(torch.uint8)[at * tensor.element_size() + bit // 8] ^= 1 << bit % 8
    for pair in ([0, 1], [8, 9], [3, 3 + chunks.ROW], [5, 5 + chunks.CPU_CHUNK], [1, 4999]):
        changed.append(tensor.clone())
        changed[-1][pair] = tensor[pair[::-1]]
    assert len({checksum(each) for each in (tensor, *changed)}) == 1 + len(changed)
    other = tensor.clone()
    other[7] = -0.0
    assert checksum(other) == checksum(tensor)
    assert checksum(tensor.view(50, 100).T.contiguous().T) == checksum(tensor.view(50, 100))


@pytest.mark.parametrize("shape", [*SHAPES, (0, 3), (5, 0), (2, 3, 2049)])
def test_chunks_are_bounded_and_cover_a_tensor_in_order(shape):
    tensor, covered = torch.arange(math.prod(shape)).view(shape), []
    for chunk in chunks.chunks(shape, CPU):
        assert tensor[chunk.key].flatten().tolist() == list(range(chunk.start, chunk.stop))
        assert chunk.stop - chunk.start <= chunks.CPU_CHUNK
        covered += range(chunk.start, chunk.stop)
    assert covered == list(range(tensor.numel()))
