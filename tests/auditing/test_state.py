"""An audit leaves no trace of its calls in whatever a clip keeps between steps."""

import collections
import dataclasses
import functools
import gc
import queue
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import clipcheck
from clipcheck.capture import precision

HISTORY, PEAK = [], 0.0


def trained():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    model(torch.randn(64, 64)).square().mean().backward()
    return model


@dataclasses.dataclass(slots=True)
class Slotted:
    peak: float = 0.0


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("recent", torch.zeros(3))


class Adaptive:
    calls = 0

    def __init__(self):
        self.tensor, self.array, self.seen = torch.zeros(4), np.zeros(4), set()
        self.helper = types.SimpleNamespace(deep=[{"window": collections.deque(maxlen=3)}], slotted=Slotted())
        self.average, self.chance = Average(), np.random.default_rng(0)

    def clip(self, parameters, max_norm, norm_type=2.0):
        norm = clip_grad_norm_(parameters, max_norm, norm_type)
        self.tensor[1], self.array[2], self.average.recent[0] = norm, norm.item(), norm
        self.helper.deep[0]["window"].append(norm.item())
        self.helper.slotted.peak = self.latest = norm.item()
        self.seen.add(self.chance.random())
        type(self).calls += 1
        return norm

    __call__ = clip

    def state(self):
        return repr((vars(self), self.average.recent, self.chance.bit_generator.state, self.calls))


@pytest.mark.parametrize(
    "give",
    [
        lambda clipper: clipper.clip,
        lambda clipper: functools.partial(clipper.clip, norm_type=2.0),
        lambda clipper: lambda parameters, max_norm, norm_type: clipper.clip(parameters, max_norm),
        lambda clipper: torch.no_grad()(lambda parameters, max_norm, norm_type: clipper(parameters, max_norm)),
    ],
    ids=["method", "partial", "closure", "decorated"],
)
def test_an_object_is_put_back_however_it_is_reached(give):
    clipper = Adaptive()
    before = clipper.state()
    assert clipcheck.audit(trained(), give(clipper), 1.0).ok
    assert clipper.state() == before


def test_a_tensor_whose_storage_is_freed_is_not_read():
    clipper = Adaptive()
    clipper.freed = torch.ones(1 << 20)
    clipper.freed.untyped_storage().resize_(0)
    assert clipcheck.audit(trained(), clipper.clip, 1.0).ok


def note(norm):
    global PEAK
    PEAK = max(PEAK, norm)
    HISTORY.append(norm)


def test_globals_and_closures_are_put_back():
    count = 0

    def clip(parameters, max_norm, norm_type):
        nonlocal count
        count += 1
        norm = clip_grad_norm_(parameters, max_norm)
        note(norm.item())
        return norm

    assert clipcheck.audit(trained(), clip, 1.0).ok
    assert (HISTORY, PEAK, count) == ([], 0.0, 0)


def test_what_another_thread_may_change_is_left_alone():
    calls = queue.Queue()

    def clip(parameters, max_norm, norm_type):
        calls.put(max_norm)
        return clip_grad_norm_(parameters, max_norm)

    assert clipcheck.audit(trained(), clip, 0.01).ok
    assert list(calls.queue) == [0.01]


@pytest.mark.parametrize("ranks", [3, 5, 6, 12, 24])
def test_autocast_shows_through_a_mean_over_any_number_of_ranks(ranks):
    terms = torch.randn(ranks, 64, 64, generator=torch.Generator().manual_seed(ranks))
    assert precision.came_from_16_bits(sum(terms.bfloat16().float() / ranks), ranks)
    assert not precision.came_from_16_bits(sum(terms / ranks), ranks)


def test_tf32_needs_no_rtol_and_hides_no_factor(monkeypatch):
    model, reference = trained(), trained()
    for parameter in model.parameters():
        parameter.grad *= 1 + 2.0**-10 * torch.randn_like(parameter)
    assert not clipcheck.audit(model, reference=reference).ok
    monkeypatch.setattr(precision, "matmul_dtype", lambda device: "tf32")
    assert clipcheck.audit(model, reference=reference).ok
    model[0].weight.grad *= 1.05
    assert clipcheck.audit(model, reference=reference).failed == ("synced",)


def test_a_norm_that_only_the_worst_rounding_explains_is_not_green():
    def clip(parameters, max_norm, norm_type):
        norm = torch.nn.utils.get_total_norm([each.grad.float() for each in parameters]) * 1.025
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
        return norm

    assert clipcheck.audit(trained().bfloat16(), clip_grad_norm_, 0.01).ok
    assert clipcheck.audit(trained().bfloat16(), clip, 0.01).status == "skip"


@pytest.mark.parametrize("collects", [True, False])
def test_the_clip_and_the_job_keep_their_garbage_collector(collects):
    model = torch.nn.Linear(2, 1)
    model(torch.ones(2)).backward()

    def clip(parameters, max_norm, norm_type):
        assert gc.isenabled() == collects
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    (gc.enable if collects else gc.disable)()
    try:
        assert (clipcheck.audit(model, clip).status, gc.isenabled()) == ("pass", collects)
    finally:
        gc.enable()
