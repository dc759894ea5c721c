"""The suite and the recorder give a clip's parameters the same roles, and the recorder knows every adapter's clip."""

import importlib
import math
import pkgutil
import types

import pytest
import torch

from clipcheck import subjects
from clipcheck.adapters import ADAPTERS
from clipcheck.capture import frameworks
from clipcheck.capture.clips import Clip, WatchedCall
from clipcheck.core.errors import InputError

MODEL = torch.nn.Linear(2, 2)
WEIGHTS = list(MODEL.parameters())


def read(function, *args, **kwargs):
    """Return the ids of the parameters, the max_norm and the norm type that the recorder reads off a call."""
    request = WatchedCall(function, args, kwargs).request()
    return request.parameters and list(map(id, request.parameters)), request.max_norm, request.norm_type


def read_the_suites_call(function):
    calls = []

    def spy(*args, **kwargs):
        calls.append(read(function, *args, **kwargs))

    spy.__wrapped__ = function
    subjects.adapt(spy).make().clip(WEIGHTS, 0.5, 3.0, types.SimpleNamespace(pp_mesh=None))
    return calls[0]


ALL = list(map(id, WEIGHTS))


@pytest.mark.parametrize(
    "function",
    [
        lambda parameters, max_norm, norm_type: 0,
        lambda weights, max_value, order: 0,
        lambda max_value, order, tensors: 0,
        lambda *, params, clip_norm, ord: 0,
        lambda params, p, max_grad_norm: 0,
        lambda p, m, eps=0, ord=2: 0,
        lambda a, b, norm_type=None: 0,
        lambda model, threshold, p=2, step=7: 0,
        lambda parameters, max_norm, norm_type, clip_value=9.0, p=1: 0,
        lambda params, max_grad_norm=1.0, p=2, clip_value=9.0: 0,
        lambda param_list, grad_clip, grad_norm_type, eps=1e-6, foreach=None: 0,
    ],
)
def test_the_recorder_reads_what_the_suite_passes(function):
    assert read_the_suites_call(function) == (ALL, 0.5, 3.0)


@pytest.mark.parametrize(
    ("function", "expected"),
    [(lambda a, b, c: 0, (ALL, None, None)), (lambda parameters, max_norm, kind=2.0: 0, (ALL, 0.5, None))],
)
def test_the_recorder_leaves_open_a_number_that_only_its_position_explains(function, expected):
    assert read_the_suites_call(function) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda parameters, step, p=2: 0,
        lambda parameters, global_step, p=2: 0,
        lambda parameters, epoch, p=2: 0,
        lambda parameters, eps, p=2: 0,
        lambda parameters, adam_epsilon, p=2: 0,
        lambda parameters, total_norm, p=2: 0,
        lambda parameters, guard=1e-6, p=2: 0,
        lambda parameters, limit=1.0, threshold=2.0, p=2: 0,
    ],
)
def test_neither_takes_another_number_for_max_norm(function):
    with pytest.raises(InputError):
        subjects.adapt(function)
    assert read(function, WEIGHTS, 5) == (ALL, None, 2)


@pytest.mark.parametrize(
    ("function", "args", "expected"),
    [
        (lambda c: 0, [0.5], (None, 0.5, None)),
        (lambda params, c: 0, [WEIGHTS, 1e-8], (ALL, None, None)),
        (lambda params, warmup, step: 0, [WEIGHTS, 100, 5], (ALL, None, None)),
        (lambda params, max_norm: 0, [WEIGHTS, None], (ALL, math.inf, None)),
        (lambda params, max_norm, ord: 0, [WEIGHTS, 0.5, "L2"], (ALL, 0.5, 2)),
        (lambda params, max_norm, ord: 0, [WEIGHTS, 0.5, "fro"], (ALL, 0.5, None)),
        (lambda tensors, max_norm: 0, [[torch.ones(2)], 0.5], (None, 0.5, None)),
        (lambda decayed, others, max_norm: 0, [WEIGHTS[:1], WEIGHTS[1:], 0.5], (None, 0.5, None)),
        (lambda self, max_norm: 0, [MODEL, 0.5], (None, 0.5, None)),
        (lambda max_norm, model: 0, [0.5, MODEL], (ALL, 0.5, None)),
        (lambda named_parameters, max_norm: 0, [list(MODEL.named_parameters()), 0.5], (ALL, 0.5, None)),
    ],
)
def test_calls_that_only_a_job_makes(function, args, expected):
    assert read(function, *args) == expected


def test_only_an_iterator_of_parameters_is_read_and_the_clip_still_gets_it():
    batches = iter([1, 2])
    call = WatchedCall(lambda weights, data: 0, (MODEL.parameters(),), {"data": batches})
    assert list(map(id, call.request().parameters)) == list(map(id, call.args[0])) == ALL
    assert list(batches) == [1, 2]


@pytest.mark.parametrize("name", ADAPTERS)
def test_the_recorder_knows_the_clip_of_every_adapter(name):
    package = "torch" if name == "fabric" else ADAPTERS[name].module  # Lightning calls torch's function
    assert package in {clip.module.partition(".")[0] for clip in frameworks.CLIPS}


def test_every_clip_in_a_frameworks_file_is_watched():
    for module in pkgutil.iter_modules(frameworks.__path__, f"{frameworks.__name__}."):
        for value in vars(importlib.import_module(module.name)).values():
            for item in value if type(value) is tuple else [value]:
                assert not isinstance(item, Clip) or item in frameworks.CLIPS
